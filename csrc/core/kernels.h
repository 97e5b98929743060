// Finds a back end's kernels: those built with it, and those generated since.
#pragma once

#include <map>
#include <mutex>

#include "core/view.h"

namespace jaxscan {

// A kernel is never freed, so a reference to one stays good.
template <class Kernel>
class GeneratedKernels {
 public:
  static GeneratedKernels& all() {
    static auto* kernels = new GeneratedKernels;  // Calls may outlast exit().
    return *kernels;
  }

  // Does nothing if there is a kernel of this name already.
  void add(const std::string& name, const Kernel& kernel) {
    const std::lock_guard lock(mutex_);
    if (!kernels_.contains(name)) kernels_[name] = new Kernel(kernel);
  }

  // Calls that are running may go on using the kernel that had this name.
  void replace(const std::string& name, const Kernel& kernel) {
    const std::lock_guard lock(mutex_);
    kernels_[name] = new Kernel(kernel);
  }

  const Kernel& find(std::string_view name) {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(name); found != kernels_.end()) return *found->second;
    throw std::invalid_argument("this process has not loaded the generated kernel " +
                                std::string(name) + ". Lower the program in this process too.");
  }

 private:
  std::mutex mutex_;
  std::map<std::string, const Kernel*, std::less<>> kernels_;
};

// Finds a kernel by its operator's name and the type of the operator's first input. The type kBytes
// stands for a kernel in GeneratedKernels, which is found by its name alone.
template <class Kernel>
const Kernel& find_kernel(const std::vector<Kernel>& builtins, std::string_view name, DType type) {
  if (type == DType::kBytes) return GeneratedKernels<Kernel>::all().find(name);
  for (const Kernel& kernel : builtins) {
    if (kernel.signature.slots[1].type == type && name == kernel.name) return kernel;
  }
  throw std::invalid_argument("there is no kernel for " + std::string(name) + " over " +
                              name_of(type));
}

}  // namespace jaxscan
