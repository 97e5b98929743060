// This is the family for a few long lines, of one or a few columns. A block takes one tile, which
// its warps hold in their registers while it finds its prefix in the tree. It has three barriers.
#pragma once

#include "cuda/grid/range_flags.h"
#include "cuda/grid/warp_lookback.h"
#include "cuda/warp/slab.h"

namespace jaxscan::cuda {

// The shared states are each warp's total, each warp's inclusive prefix, and the look-back's folds.
template <class Op, class Shape>
struct LongLines : Shape {
  using Shape::kColumns, Shape::kSteps, Shape::kWarps;
  using State = StateOf<Op>;
  using WarpSlab = Slab<Op, Shape, i64>;
  static constexpr int kSlots = Op::Operands::kSize;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    scan_with_range_check<Op>(arrays, [&] { return scan_tile(arrays); });
  }

  static JAXSCAN_DEVICE FlaggedColumns scan_tile(const Arrays& arrays) {
    const Grid& grid = arrays.grid;
    const Task task(grid, grid.tiles > 1);
    const int warp = warp_index();
    char* shared = SharedStates<State>{grid}.end() + warp * grid.warp_bytes;
    const WarpSlab slab{arrays, shared, task.line_group, grid.length};

    constexpr int kTileSteps = kWarps * WarpSlab::kTileSteps;
    const i64 tile = i64(arrays.reverse() ? grid.tiles - 1 - task.tile : task.tile) * kTileSteps;
    const i64 part = tile + (arrays.reverse() ? kWarps - 1 - warp : warp) * WarpSlab::kTileSteps;
    typename WarpSlab::LaneRun run{arrays};
    slab.start_copies(part);
    slab.read(run, part);
    if (grid.length - tile >= kTileSteps) {
      scan(task, warp, run, slab.template in_one_line<kSteps>(part));
    } else {
      scan(task, warp, run, slab.template in_one_line<1>(part));
    }
    slab.write(run, part);
    return {task.line_group, run.flagged_columns};
  }

  static JAXSCAN_DEVICE void scan(const Task& task, int warp, auto& run, const auto& locate) {
    const Grid& grid = run.arrays.grid;
    const Op op{run.arrays.options()};
    const SharedStates<State> shared{grid};
    const int lane = lane_index();

    RunStates<Op, kSteps> states[kColumns];
    Prefix<State> prefixes[kColumns];
    Tuple<State, kColumns> own;
    JAXSCAN_UNROLL(kColumns)
    for (int column = 0; column < kColumns; ++column) {
      states[column] = load_terms(op, run, column, locate);
      const LaneScan<State> lanes(op, scan_terms(op, states[column]));
      prefixes[column] = lanes.before();
      own.at[column] = lanes.own();
    }
    // This comes after all the shuffles. If it were among them, the compiler might copy them to
    // both sides of the branch, and the lanes would have to meet from there.
    const auto share = [&](int first) {
      repeat<kColumns>([&](int column) { shared.put(first + column * kWarps, own.at[column]); });
    };
    if (lane == kWarp - 1) share(warp);
    barrier();  // The warps' totals are written.

    Tuple<State, kColumns> total{};
    if (warp == 0) {
      JAXSCAN_UNROLL(kColumns)
      for (int column = 0; column < kColumns; ++column) {
        const LaneScan<State, kWarps> warps(op, shared.get(column * kWarps + lane % kWarps));
        own.at[column] = warps.own();
        total.at[column] = warps.at(kWarps - 1);
      }
      if (lane < kWarps) share(kColumns * kWarps + lane);
    }
    const WarpLookback<Op, kWarps, kColumns, false> lookback{op, grid, task, 2 * kColumns * kWarps};
    lookback.exchange(warp, total);
    if (!lookback.is_wanted()) return;
    barrier();  // The warps' prefixes and the folds are written.

    const bool has_resets = run.arrays.has(Resets{});
    JAXSCAN_UNROLL(kColumns)
    for (int column = 0; column < kColumns; ++column) {
      const int own = (kColumns + column) * kWarps + warp;
      if (warp > 0) prefixes[column].prepend(op, shared.get(own - 1, has_resets));
      lookback.prepend_tiles(prefixes[column], column, has_resets);
      apply_prefix(op, prefixes[column].state, states[column]);
      store_results(op, run, column, locate, states[column]);
    }
  }
};

}  // namespace jaxscan::cuda
