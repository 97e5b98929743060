// Scans within a block. Each thread scans a run of consecutive rows of one column, and then the
// threads of a column scan their totals together.
#pragma once

#include "core/accumulator.h"
#include "core/operators/segmented.h"
#include "core/range_check.h"
#include "cuda/block/cursor.h"

// Source that is compiled at run time may set this, for a schedule.
#if !defined(JAXSCAN_UNROLL_BY)
#define JAXSCAN_UNROLL_BY 0
#endif

namespace jaxscan::cuda {

// Shared memory starts with room for one state for each thread.
template <class State>
JAXSCAN_DEVICE State* exchange() {
  return reinterpret_cast<State*>(shared_memory());
}

// This is a thread's position in its block. Runs count in scan order.
struct ThreadCoord {
  int run;
  int column;

  JAXSCAN_DEVICE explicit ThreadCoord(const Grid& grid)
      : run(thread_index() / grid.thread_columns), column(thread_index() % grid.thread_columns) {}
};

// Narrow states are worth more code than wide ones, which would also spill.
template <class State>
inline constexpr bool kIsNarrow = sizeof(State) <= 16;
template <class Op, Storage kStorage>
inline constexpr bool kIsLight = kStorage != Storage::kMixed && kIsNarrow<StateOf<Op>>;

template <class Op, class Io>
JAXSCAN_DEVICE void store_step(const Op& op, Io& io, StateOf<Op> term, StateOf<Op> before,
                               StateOf<Op> after) {
  if constexpr (kChecksRange<Op>) {
    io.is_flagged |=
        is_large(op, after) | (!term.first & is_growing(op, term) & has_decayed(op, before));
  }
  op.store(io, select(stores_before<Op>(io.tile.grid.options), before, after));
}

// Takes `state` through the `count` steps after the one that `io` points at. With kWraps, they may
// go on into later lines, which must start from no initial state.
template <bool kStore, bool kWraps, Storage kStorage, class Op>
JAXSCAN_DEVICE void scan_steps(const Op& op, Cursor<kStorage>& io, int count, StateOf<Op>& state) {
  Accumulator<StateOf<Op>, kBlockSteps<Op>> running{state};
  const auto take = [&](StateOf<Op> term, bool may_start_block) {
    StateOf<Op> before = state;
    if constexpr (kWraps) {
      term.first |= io.step == 0;
      before = select(io.step == 0, op.identity(io), before);
    }
    running.add(op, term, may_start_block);
    state = running.total;
    if (kStore) store_step(op, io, term, before, state);
  };
  const auto leave = [&] {
    if (kStore && kWraps && io.is_last()) op.store_final(io, state);
    io.template advance<kWraps>();
  };
  // A store may overwrite an input, so the compiler would not move a load before one.
  constexpr int kGroup = JAXSCAN_UNROLL_BY ? JAXSCAN_UNROLL_BY : kIsLight<Op, kStorage> ? 4 : 1;
  if constexpr (kGroup > 1) {
    JAXSCAN_UNROLL(1)
    for (; count >= kGroup; count -= kGroup) {
      StateOf<Op> group[kGroup];
      auto reader = io;
      repeat<kGroup>([&](int i) {
        reader.template advance<kWraps>();
        group[i] = op.load(reader);
      });
      repeat<kGroup>([&](int i) {
        leave();
        take(group[i], i == 0);
      });
    }
  }
  JAXSCAN_UNROLL(1)
  for (; count > 0; --count) {
    leave();
    take(op.load(io), true);
  }
}

// Takes `state` through a thread's run. With kStore it is the state before the run, and the results
// are stored. Without, it is ignored, and becomes the total of the run alone. Returns whether
// the run needs a sequential scan.
template <bool kStore, Storage kStorage, class Op>
JAXSCAN_DEVICE bool thread_scan(const Op& op, const Tile& tile, const Buffer* buffers, int run,
                                int column, StateOf<Op>& state) {
  const int first = run * tile.grid.run;
  Cursor<kStorage> io(tile, buffers, first, column);
  const bool has_initial = io.has(typename Op::Initial{});
  // Taking one line's part of the run at a time leaves the inner loop nothing to check. But in
  // lines that are shorter than a warp's runs, it brings the warp's threads to the same step, and
  // so to the same banks of shared memory.
  const bool has_short_lines = tile.lines > 1 && tile.steps < kWarp * tile.grid.run;
  const bool wraps = kIsLight<Op, kStorage> && has_short_lines && !has_initial;
  bool joins = kStore;
  JAXSCAN_UNROLL(1)
  for (int left = min_of(tile.grid.run, tile.rows - first); left > 0; io.template advance<true>()) {
    const int count = wraps ? left : min_of(left, tile.steps - io.step);
    left -= count;
    auto term = op.load(io);
    if (io.is_first()) {
      joins = has_initial;
      state = joins ? op.load_initial(io) : op.identity(io);
      state.first = true;
      term.first |= !joins;
    }
    const auto after = select(joins, op.combine(state, term), term);
    if (kStore) store_step(op, io, term, state, after);
    state = after;
    if (!wraps) {
      scan_steps<kStore, false>(op, io, count - 1, state);
    } else if constexpr (kIsLight<Op, kStorage>) {
      scan_steps<kStore, true>(op, io, count - 1, state);
    }
    if (kStore && io.is_last()) op.store_final(io, state);
  }
  return io.is_flagged;
}

template <bool kStore, class Op>
JAXSCAN_DEVICE bool thread_scan(const Op& op, const Tile& tile, const Buffer* buffers, int run,
                                int column, StateOf<Op>& state) {
  if (kIsGenerated<Op> || tile.grid.storage == Storage::kUnconverted) {
    return thread_scan<kStore, Storage::kUnconverted>(op, tile, buffers, run, column, state);
  }
  if constexpr (kSame<typename Op::Initial::Type, float>) {
    if (tile.grid.storage == Storage::kBFloat16) {
      return thread_scan<kStore, Storage::kBFloat16>(op, tile, buffers, run, column, state);
    }
  }
  if constexpr (!kIsGenerated<Op>) {
    return thread_scan<kStore, Storage::kMixed>(op, tile, buffers, run, column, state);
  }
  return false;
}

// Leaves in `exchange` the inclusive scan of the totals of each column's `runs` runs. Every thread
// must call it, and `exchange` must not be in use.
template <class Op, class State>
JAXSCAN_DEVICE void block_scan(const Op& op, const Grid& grid, const ThreadCoord& coord,
                               bool active, int runs, State total) {
  State* entry = exchange<State>() + thread_index();
  JAXSCAN_UNROLL(1)
  for (int span = 1;; span *= 2) {
    if (active) *entry = total;
    barrier();  // The totals are written.
    if (span >= runs) return;
    if (active && coord.run >= span) total = op.combine(entry[-span * grid.thread_columns], total);
    barrier();  // The totals are read.
  }
}

}  // namespace jaxscan::cuda
