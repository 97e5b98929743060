// This is the family for panels. The lanes take 32 columns, and each warp takes a run of the
// tile's steps.
#pragma once

#include "cuda/grid/range_flags.h"
#include "cuda/grid/warp_lookback.h"
#include "cuda/warp/panel.h"

namespace jaxscan::cuda {

// Joins the totals of a tile's warps, with one barrier. Calls use two sets of shared states in
// turn, so a warp can write its next total while others still read the last ones.
template <int kWarps>
struct WarpJoin {
  Arrays arrays;
  int warp;
  int first_shared = 0;

  template <class State>
  JAXSCAN_DEVICE Joined<State> operator()(const auto& op, const State& own) {
    const SharedStates<State> shared{arrays.grid};
    const int first = first_shared + lane_index();
    first_shared ^= kWarps * kWarp;
    // Without resets, only the first warp can hold the start of a line.
    const bool has_resets = arrays.has(Resets{});
    shared.put(first + warp * kWarp, own, has_resets || warp == 0);
    barrier();  // The totals are written.
    const State start = shared.get(first);
    Joined<State> joined{{start, warp > 0}, start};
    JAXSCAN_UNROLL(kWarps)
    for (int other = 1; other < kWarps; ++other) {
      joined.before.state = select(other == warp, joined.total, joined.before.state);
      joined.total = op.combine(joined.total, shared.get(first + other * kWarp, has_resets));
    }
    return joined;
  }
};

// A block takes all the tiles of its panel, and loads the next while it scans this one.
template <class Op, class Shape>
struct SerialPanels : Shape {
  using Shape::kSteps, Shape::kWarps;
  static constexpr int kSlots = Op::Operands::kSize, kTileSteps = kWarps * kSteps;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    scan_with_range_check<Op>(arrays, [&] { return scan_panel(arrays); });
  }

  static JAXSCAN_DEVICE FlaggedColumns scan_panel(const Arrays& arrays) {
    const Grid& grid = arrays.grid;
    const Op op{arrays.options()};
    const Panel<Op, kSteps> panel(arrays, block_index());
    WarpJoin<kWarps> join{arrays, warp_index()};
    SerialScan<Op> serial;
    Run<Op, kSteps, 1> next{arrays, panel.column};
    panel.load(next, join.warp * kSteps);
    u32 is_flagged = 0;
    JAXSCAN_UNROLL(1)
    for (int tile = 0, length = int(grid.length); tile < length; tile += kTileSteps) {
      const int done = tile + join.warp * kSteps;
      Run<Op, kSteps, 1> run = next;
      const auto scan = [&](auto is_whole) {
        const auto locate = panel.template locate<is_whole.value>(done);
        auto states = load_terms(op, run, 0, locate);
        if (is_whole.value && tile + kTileSteps < length) panel.load(next, done + kTileSteps);
        serial.scan(op, states, join);
        store_results(op, run, 0, locate, states);
        panel.template store<is_whole.value>(run, done);
      };
      length - tile >= kTileSteps ? scan(Constant<true>{}) : scan(Constant<false>{});
      is_flagged |= run.flagged_columns;
    }
    return {block_index(), is_flagged << lane_index()};
  }
};

// A block takes one tile, and finds its prefix in the tree. It has three barriers.
template <class Op, class Shape>
struct ChainedPanels : Shape {
  using Shape::kSteps, Shape::kWarps;
  static constexpr int kSlots = Op::Operands::kSize, kTileSteps = kWarps * kSteps;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    scan_with_range_check<Op>(arrays, [&] { return scan_tile(arrays); });
  }

  static JAXSCAN_DEVICE FlaggedColumns scan_tile(const Arrays& arrays) {
    const Grid& grid = arrays.grid;
    const Op op{arrays.options()};
    const Task task(grid, true);
    const Panel<Op, kSteps> panel(arrays, task.line_group);
    WarpJoin<kWarps> join{arrays, warp_index()};
    const i64 tile = i64(task.tile) * kTileSteps, done = tile + join.warp * kSteps;
    Run<Op, kSteps, 1> run{arrays, panel.column};
    panel.load(run, done);
    const auto scan = [&](auto is_whole) {
      const auto locate = panel.template locate<is_whole.value>(done);
      auto states = load_terms(op, run, 0, locate);
      Joined<StateOf<Op>> joined = join(op, scan_terms(op, states));
      const WarpLookback<Op, kWarps, 1, true> lookback{op, grid, task, kWarps * kWarp};
      lookback.exchange(join.warp, {{joined.total}});
      if (!lookback.is_wanted()) return;
      barrier();  // The folds are written.
      lookback.prepend_tiles(joined.before, 0, arrays.has(Resets{}));
      apply_prefix(op, joined.before.state, states);
      store_results(op, run, 0, locate, states);
      panel.template store<is_whole.value>(run, done);
    };
    grid.length - tile >= kTileSteps ? scan(Constant<true>{}) : scan(Constant<false>{});
    return {task.line_group, run.flagged_columns << lane_index()};
  }
};

}  // namespace jaxscan::cuda
