// Joins partial sums in the order that jaxscan/_compiler/scalar/summation.py specifies.
#pragma once

#include "core/base.h"

namespace jaxscan {

// Merges the upper half of `kCount` blocks of totals into the lower half, until one block remains.
template <int kCount, int kBlock, class Total>
JAXSCAN_INLINE void merge_halves(Total* totals, auto merge) {
  if constexpr (kCount > 1) {
    constexpr int kHalf = kCount / 2 * kBlock;
#if defined(__CUDACC__)
#pragma unroll
#else
#pragma GCC unroll 32
#endif
    for (int i = 0; i < kHalf; ++i) totals[i] = merge(totals[i], totals[i + kHalf]);
    merge_halves<kCount / 2, kBlock>(totals, merge);
  }
}

}  // namespace jaxscan
