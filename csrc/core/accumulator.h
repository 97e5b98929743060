// Keeps a running total whose rounding error grows slowly.
//
// Adding n terms one by one can err by n / 4 roundings, and does when the terms are alike. Here
// they are added in blocks, and a block joins the total as one term, for one more combine a step.
// With blocks of 16 at every level of a scan, its error is that of jnp.cumsum.
#pragma once

#include "core/operator.h"

namespace jaxscan {

// This is the number of terms in a block. With 1, an accumulator is a plain loop.
template <class Op>
inline constexpr int kBlockSteps = kAccumulates<Op> ? 16 : 1;

template <class State, int kBlock>
struct Accumulator {
  State total{};  // A caller may set this before the first `add`.
  State before_block{};
  State block{};
  int left = 0;  // The block takes this many more terms.

  // An unrolled loop can let only its first step start a block, so that the others check nothing.
  JAXSCAN_INLINE void add(const auto& op, const State& term, bool may_start_block = true) {
    if (may_start_block && left <= 0) [[unlikely]] {
      before_block = total;
      block = term;
      left = kBlock;
    } else {
      block = op.combine(block, term);
    }
    --left;
    total = op.combine(before_block, block);
  }
};

template <class State>
struct Accumulator<State, 1> {
  State total{};

  JAXSCAN_INLINE void add(const auto& op, const State& term, bool = true) {
    total = op.combine(total, term);
  }
};

}  // namespace jaxscan
