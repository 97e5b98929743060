// Instantiates the kernel for a built-in operator.
#pragma once

#include "cpu/kernels/reduce.h"
#include "cpu/kernels/scan.h"

namespace jaxscan::cpu {
namespace {

template <class Op>
constexpr KernelVariant make_variant() {
  KernelVariant variant{sizeof(StateOf<Op>), combine_states<Op>};
  if constexpr (kReduces<Op>) {
    variant.fold = fold_tile<Op>;
    variant.finish = finish_lines<Op>;
  } else {
    variant.along = scan_run<Op, true>;
    variant.across = scan_run<Op, false>;
    variant.transposes = kTransposes<Op>;
    variant.accumulates = kAccumulates<Op>;
    variant.in_order = get_sequential_kernel<Op>();
  }
  return variant;
}

template <class Op>
constexpr Kernel make_kernel(const char* name) {
  Kernel kernel{name, kSignature<Op>, Cursor<Op>::W, make_variant<Op>()};
  if constexpr (!kReduces<Op>) kernel.segmented = make_variant<Segmented<Op>>();
  return kernel;
}

}  // namespace
}  // namespace jaxscan::cpu
