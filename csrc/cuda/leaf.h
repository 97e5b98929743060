// Defines the values and functions that generated statements compute with on CUDA. cpu/leaf.h has
// the same names.
#pragma once

#include "core/generated.h"
#include "cuda/port.h"

namespace jaxscan::cuda {

template <class T>
using Leaf = T;

// Returns exp(x) in two instructions, where CUDA's takes eight. Its error grows with |x| as that
// from rounding x does, so it is for an x that is a rounded product anyway.
JAXSCAN_DEVICE float call_exp_of_productf(float x) { return approximate_exp2(x * 1.44269504f); }

}  // namespace jaxscan::cuda

// Defines call_NAME, for a function of C's.
#define JAXSCAN_INSTRUCTION(T, name) \
  JAXSCAN_INLINE T call_##name(auto... arguments) { return JAXSCAN_MATH(name)(arguments...); }
#define JAXSCAN_OWN_FUNCTION(T, name, function, inlining) JAXSCAN_INSTRUCTION(T, name)
#define JAXSCAN_APPROXIMATE_FUNCTION(T, name, function, inlining)  // It is defined above.
#define JAXSCAN_FUNCTION(T, name, shape) JAXSCAN_INSTRUCTION(T, name)
