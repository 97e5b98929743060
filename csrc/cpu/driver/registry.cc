#include "cpu/driver/registry.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "builtins/all.h"
#include "core/kernels.h"
#include "cpu/loop/kernel.h"

namespace jaxscan::cpu {
namespace {

template <InstructionSet kSet>
void add_set(std::deque<KernelSet>& sets, const char* name, int vector_bytes,
             const char* compiler_flags) {
  KernelSet& set = sets.emplace_back();
  set.name = name;
  set.vector_bytes = vector_bytes;
  set.compiler_flags = compiler_flags;
#define JAXSCAN_ENTRY(name, header, Op) builtin_kernel<kSet, Op>(),
  set.kernels = {JAXSCAN_BUILTINS(JAXSCAN_ENTRY)};
#undef JAXSCAN_ENTRY
}

std::deque<KernelSet> detect() {
  std::deque<KernelSet> sets;
  add_set<InstructionSet::baseline>(sets, "baseline", 16, "");
#if defined(JAXSCAN_X86_KERNELS)
  // These checks include the operating system's support. Every processor with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  add_set<InstructionSet::avx2>(sets, "avx2", 32, JAXSCAN_AVX2_FLAGS);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("bmi2")) {
    add_set<InstructionSet::avx512>(sets, "avx512", 64, JAXSCAN_AVX512_FLAGS);
  }
#endif
  return sets;
}

std::atomic<const KernelSet*> chosen = nullptr;

}  // namespace

const std::deque<KernelSet>& kernel_sets() {
  static const auto* sets = new std::deque<KernelSet>(detect());  // Calls may outlast exit().
  return *sets;
}

const KernelSet& active_kernel_set() {
  const KernelSet* set = chosen;
  return set ? *set : kernel_sets().back();
}

void use_kernel_set(std::string_view name) {
  for (const KernelSet& set : kernel_sets()) {
    if (name == set.name) return chosen.store(&set);
  }
  throw std::invalid_argument("this processor has no instruction set " + std::string(name));
}

const KernelSet& kernel_set_with(i64 vector_bytes) {
  const KernelSet& active = active_kernel_set();
  for (const KernelSet& set : kernel_sets()) {
    if (set.vector_bytes == vector_bytes && vector_bytes < active.vector_bytes) return set;
  }
  return active;
}

void load_kernel(const std::string& name, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (const void* loop = library ? dlsym(library, "jaxscan_loop") : nullptr) {
    return GeneratedKernels<LoopKernel>::all().replace(name, *static_cast<const LoopKernel*>(loop));
  }
  const void* kernel = library ? dlsym(library, "jaxscan_kernel") : nullptr;
  if (!kernel) throw std::runtime_error(dlerror());
  GeneratedKernels<Kernel>::all().replace(name, *static_cast<const Kernel*>(kernel));
}

}  // namespace jaxscan::cpu
