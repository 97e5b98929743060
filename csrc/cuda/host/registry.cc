#include "cuda/host/registry.h"

#include <algorithm>
#include <utility>

#include "builtins/all.h"
#include "core/kernels.h"
#include "cuda/parameters.h"

namespace jaxscan::cuda {

const std::vector<Kernel>& builtin_kernels() {
#define JAXSCAN_ENTRY(name, header, Op) make_kernel<Op>(name),
  // It is never freed, as calls may outlast exit().
  static const auto* kernels = new std::vector<Kernel>{JAXSCAN_BUILTINS(JAXSCAN_ENTRY)};
#undef JAXSCAN_ENTRY
  return *kernels;
}

void declare_generated(const std::string& name, std::vector<Slot> slots, StateSize state,
                       bool is_inlined, bool checks_range) {
  if (slots.size() < 2 || std::ssize(slots) > kMaxSlots) {
    throw std::invalid_argument("a CUDA kernel cannot take " + std::to_string(slots.size()) +
                                " arrays");
  }
  struct Owned {
    std::vector<Slot> slots;
    std::string names = "resets";
  };
  auto* owned = new Owned{std::move(slots)};
  const int size = int(owned->slots.size());
  for (int slot = 1; slot < size; ++slot) owned->names += " slot" + std::to_string(slot);
  const bool reduces =
      !checks_range && std::none_of(owned->slots.begin(), owned->slots.end(),
                                    [](const Slot& slot) { return slot.role == Role::kOutput; });
  const Signature signature{owned->names.c_str(), owned->slots.data(), size, reduces};
  GeneratedKernels<Kernel>::all().add(
      name, {"generated", signature, state, false, is_inlined, checks_range});
}

void declare_loop(const std::string& name) {
  GeneratedKernels<Kernel>::all().add(name, {"loop", {}, {}, false, true});
}

void declare_variant(const std::string& name, const Kernel& builtin) {
  Kernel variant = builtin;
  variant.library = new Library;
  GeneratedKernels<Kernel>::all().add(name, variant);
}

}  // namespace jaxscan::cuda
