// Folds a run for an operator that commutes. Here `Op` is the operator itself, not a Segmented.
#pragma once

#include "core/operators/reduction.h"
#include "cuda/thread/run.h"

namespace jaxscan::cuda {

// Folds kCount steps in halves, so that the combines do not wait for each other. `cursor(step)`
// gives each step's `io`.
template <int kCount, int kFirst = 0, class Op>
JAXSCAN_DEVICE StateOf<Op> fold_halves(const Op& op, const auto& cursor) {
  if constexpr (kCount == 1) {
    const auto io = cursor(kFirst);
    return op.load(io);
  } else {
    const StateOf<Op> earlier = fold_halves<kCount / 2, kFirst>(op, cursor);
    return op.combine(earlier, fold_halves<kCount - kCount / 2, kFirst + kCount / 2>(op, cursor));
  }
}

template <int kCount, class Op>
JAXSCAN_DEVICE StateOf<Op> fold_run(const Op& op, const auto& cursor) {
  return fold_halves<kCount>(op, cursor);
}

// An extremum with its index takes a dozen instructions to load and combine. Comparing the values
// themselves takes three, and gives the same winner unless the run has a NaN. The steps must come
// in memory order.
template <int kCount, class T>
JAXSCAN_DEVICE auto fold_run(const IndexedReduceExtremum<T>& op, const auto& cursor) {
  using Int = typename IndexedReduceExtremum<T>::Int;
  const auto first = cursor(0);
  T best = op.sort_key(op.term(first)), previous = best;
  int offset = 0;
  bool has_nan = best != best;
  JAXSCAN_UNROLL(kCount)
  for (int step = 1; step < kCount; ++step) {
    const auto io = cursor(step);
    const T key = op.sort_key(op.term(io));
    // One instruction tests two values for NaN.
    if (step % 2 == 1 || step == kCount - 1) has_nan |= (key != key) | (previous != previous);
    previous = key;
    if (op.options.ties_first ? key > best : key >= best) {
      best = key;
      offset = int(io.place.step - first.place.step);
    }
  }
  if (has_nan) return fold_halves<kCount>(op, cursor);
  return op.state(op.sort_key(best), Int(first.place.step + offset));
}

}  // namespace jaxscan::cuda
