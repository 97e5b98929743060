// Scans the columns of a square (squares.h) for cumlogsumexp, with one exp for each step where
// combines would take two. `rows` has all of a column's steps except the last.
#pragma once

#include "core/math.h"
#include "cpu/kernels/batch.h"

namespace jaxscan::cpu {
namespace {

// The operator's state is (peak, rest), as in LogAddition, and it loads a rest of 0.
template <class Op>
constexpr bool kSumsLogs = requires(Op op, typename Op::Widest x) { op.monoid().weight(x, x); };

template <class Op>
struct LogColumns {
  using State = StateOf<Op>;
  using T = typename Op::Widest;
  static constexpr int kRows = Cursor<Op>::W - 1;

  const Op& op;
  State* rows;

  // Returns the columns' totals, and leaves in each row its term and that term's weight.
  // Meanwhile it prefetches from `ahead` on, as the passes that load and store have no work to hide
  // their waits behind.
  JAXSCAN_INLINE State weigh(Cursor<Op>& ahead) const {
    auto peak = highest();
    auto heaviest = decltype(peak)(T(0)), rest = heaviest;
    for (int row = 0; row < kRows; ++row) {
      const auto weight = rows[row].second = op.monoid().weight(rows[row].first, peak);
      // The peak's weight of 1 stays out of the sum, which would lose the small ones to it.
      rest = rest + select(heaviest < weight, heaviest, weight);
      heaviest = max_leaf(heaviest, weight);
      fetch(ahead);
    }
    fetch(ahead);
    return {peak, rest};
  }

  // Turns weighed rows into the results of a scan that starts from `before`, and the last row into
  // its result too. Each is left as a state whose rest is 0.
  JAXSCAN_INLINE void scan_from(State before) const {
    const auto monoid = op.monoid();
    const auto peak = highest(), base = monoid.value(before), last = monoid.value(rows[kRows]);
    rows[kRows] = monoid.state(last);
    if (any((base >= peak) ^ true)) {
      for (int row = 0; row < kRows; ++row) {
        rows[row] = before = op.combine(before, monoid.state(rows[row].first));
      }
      for (int row = 0; row < kRows; ++row) rows[row] = monoid.state(monoid.value(rows[row]));
      return;
    }
    // No term outweighs all that is before its column, so one scale makes each a share of that.
    const auto scale = monoid.weight(peak, base);
    auto sum = decltype(peak)(T(0));
    repeat<kRows>([&](int row) {
      sum = sum + rows[row].second;
      rows[row].second = scale * sum;
    });
    // The last row was summed another way, and rounding must not take a result past it.
    const auto settle = [&](int row, auto value) {
      rows[row] = monoid.state(select(last < value, last, value));
    };
    // Some way along a line the shares are small, and their logs take a third of the work.
    if (any((rows[kRows - 1].second < T(kSmallLog)) ^ true)) {
      for (int row = 0; row < kRows; ++row)
        settle(row, monoid.value(State{base, rows[row].second}));
    } else {
      repeat<kRows>([&](int row) { settle(row, base + log1p_small<T>(rows[row].second)); });
    }
  }

 private:
  static JAXSCAN_INLINE void fetch(Cursor<Op>& io) {
    io.prefetch(typename Op::X{});
    io.prefetch(typename Op::Out{});
    io.advance(1);
  }

  JAXSCAN_INLINE Pack<T, kRows + 1> highest() const {
    auto peak = rows[0].first;
    repeat<kRows - 1>([&](int row) { peak = max_leaf(peak, rows[row + 1].first); });
    return peak;
  }
};

// This replaces `batch.store()` where every rest is 0.
template <class Op>
JAXSCAN_INLINE void store_peaks(const Batch<Op, true>& batch) {
  batch.for_each([](auto& io, auto& state) { io.store(typename Op::Out{}, state.first); });
}

}  // namespace
}  // namespace jaxscan::cpu
