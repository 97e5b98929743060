// Defines what the source of a generated operator needs on the CPU. cuda/generated.h has the same
// names.
#pragma once

#include "cpu/kernels/scan.h"
#include "cpu/leaf.h"

namespace jaxscan::cpu {
namespace {

using Flag = bool;  // A state holds a bool in this type.

template <class Op>
constexpr Kernel make_generated_kernel() {
  constexpr int kStateBytes = sizeof(StateOf<Op>);
  const KernelVariant plain{
      kStateBytes,     combine_states<Op>, scan_run<Op, true>,         scan_run<Op, false>,
      kTransposes<Op>, kAccumulates<Op>,   get_sequential_kernel<Op>()};
  return {"generated", kSignature<Op>, kLanes, plain, {}, ceil_div(kStateBytes, 2 * kVectorBytes)};
}

}  // namespace
}  // namespace jaxscan::cpu

#define JAXSCAN_EXPORT(Op)                                                        \
  extern "C" __attribute__((visibility("default"))) const Kernel jaxscan_kernel = \
      make_generated_kernel<Op>();
