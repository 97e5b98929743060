// Lists the built-in kernels that this processor can run, and loads generated ones.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernel.h"

namespace jaxscan::cpu {

struct KernelSet {
  const char* name;
  int vector_bytes;
  const char* compiler_flags;  // These select the instruction set.
  std::vector<Kernel> kernels;
  mutable std::atomic<i64> calls = 0;
};

// Lists the sets from the baseline to the widest.
const std::deque<KernelSet>& kernel_sets();

// Returns the widest set, unless `use_kernel_set` chose another.
const KernelSet& active_kernel_set();
void use_kernel_set(std::string_view name);

// Returns the set with such vectors, or the active set if that is narrower.
const KernelSet& kernel_set_with(i64 vector_bytes);

// Adds the kernel in a library that was built from generated.h or loop/box.h, in place of any
// other build of it. Throws std::runtime_error.
void load_kernel(const std::string& name, const std::string& path);

}  // namespace jaxscan::cpu
