// Defines what the source of a generated operator needs on CUDA. cpu/generated.h has the same
// names.
#pragma once

#include "cuda/kernels/export.h"
#include "cuda/leaf.h"

namespace jaxscan::cuda {

// A state holds a bool in this type, as states are published in pieces of 32 bits.
using Flag = u32;

}  // namespace jaxscan::cuda

// The source defines JAXSCAN_STATE_SCALARS as the numbers that the host is given.
#define JAXSCAN_EXPORT(Op)                                                                 \
  constexpr StateSize kPlanned = size_of_generated_state(JAXSCAN_STATE_SCALARS);           \
  constexpr StateSize kCompiled = size_of_state<StateOf<Segmented<Op>>>();                 \
  static_assert(kPlanned.bytes == kCompiled.bytes && kPlanned.pieces == kCompiled.pieces); \
  JAXSCAN_EXPORT_KERNEL(jaxscan_kernel, KernelOf<Segmented<Op>>)
