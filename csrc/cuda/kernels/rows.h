// This is the family for rows: slabs of one or a few columns, with enough lines to give each warp
// its own. A warp takes its tiles in order, and copies the next while it scans this one, with no
// barrier.
#pragma once

#include "cuda/block/shared_states.h"
#include "cuda/thread/sequential.h"
#include "cuda/warp/slab.h"

namespace jaxscan::cuda {

// With kPacked a warp's slab has several lines, and each start of a line in it is a reset. So lines
// of any length fill the lanes.
template <class Op, class Shape, bool kPacked>
struct RowsKernel : Shape {
  using Shape::kColumns, Shape::kGrain, Shape::kSteps;
  using WarpSlab = Slab<Op, Shape, int>;
  static constexpr int kSlots = Op::Operands::kSize, kTileSteps = WarpSlab::kTileSteps;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    const Op op{arrays.options()};
    const int warp = warp_index();
    const i64 first_line = (i64(block_index()) * Shape::kWarps + warp) * grid.tile_lines;
    if (first_line >= grid.lines) return;
    const int lines = kPacked ? int(min_of<i64>(grid.tile_lines, grid.lines - first_line)) : 1;
    const int steps = lines * int(grid.length);
    char* shared = SharedStates<StateOf<Op>>{grid}.end() + warp * grid.warp_bytes;
    const WarpSlab slab{arrays, shared, first_line, steps};

    const auto join = []<class State>(const auto& op, const State& total) {
      const LaneScan<State> lanes(op, total);
      return Joined<State>{lanes.before(), lanes.at(kWarp - 1)};
    };
    SerialScan<Op> scans[kColumns];
    const int jump = arrays.reverse() ? -kTileSteps : kTileSteps;
    int tile = arrays.reverse() ? (steps - 1) / kTileSteps * kTileSteps : 0;
    slab.start_copies(tile);
    u32 flagged_columns = 0;
    JAXSCAN_UNROLL(1)
    for (bool has_next = true; has_next; tile += jump) {
      typename WarpSlab::LaneRun run{arrays, 0, kPacked ? u16(shared - shared_memory()) : -1};
      slab.read(run, tile);
      has_next = u32(tile + jump) < u32(steps);
      if (has_next) slab.start_copies(tile + jump);

      const auto scan = [&](const auto& locate) {
        JAXSCAN_UNROLL(kColumns)
        for (int column = 0; column < kColumns; ++column) {
          auto states = load_terms(op, run, column, locate);
          scans[column].scan(op, states, join);
          store_results(op, run, column, locate, states);
        }
      };
      if constexpr (kPacked) {
        scan(in_several_lines(slab, tile, lines));
      } else if (steps - tile >= kTileSteps) {
        scan(slab.template in_one_line<kSteps>(tile));
      } else {
        scan(slab.template in_one_line<1>(tile));
      }
      slab.write(run, tile);
      flagged_columns |= run.flagged_columns;
    }
    if (kPacked) slab.write_line_results(lines);
    if constexpr (kChecksRange<Op>) {
      const u32 mask =
          join_column_masks(flagged_columns, [](bool flag) { return vote(kAllLanes, flag) != 0; });
      if (mask == 0) return;
      sync_warp(kAllLanes);  // The lanes' results are stored.
      rescan_line_group<Op>(arrays, first_line, 0, lane_index(), kWarp,
                            [&](int column) { return (mask & get_column_bit(column)) != 0; });
    }
  }

  // Returns the `locate` of a run. Lines start and end only between its grains.
  static JAXSCAN_DEVICE auto in_several_lines(const WarpSlab& slab, int tile, int lines) {
    constexpr int kGrains = kSteps / kGrain;
    const u32 length = u32(slab.arrays.grid.length), start = u32(tile + slab.run_start());
    Tuple<int, kGrains + 1> line, step;  // Each grain starts here, in memory order.
    line.at[0] = int(start / length);
    step.at[0] = int(start % length);
    JAXSCAN_UNROLL(kGrains)
    for (int i = 0; i < kGrains; ++i) {
      const bool wraps = u32(step.at[i] + kGrain) == length;
      line.at[i + 1] = line.at[i] + wraps;
      step.at[i + 1] = wraps ? 0 : step.at[i] + kGrain;
    }
    return [slab, line, step, lines](int in_run) {
      const int grain = slab.flip(in_run) / kGrain, offset = slab.flip(in_run) % kGrain;
      const bool is_low = offset == 0 && step.at[grain] == 0;
      const bool is_high = offset == kGrain - 1 && step.at[grain + 1] == 0;
      const bool reverse = slab.arrays.reverse(), exists = line.at[grain] < lines;
      return Position{slab.line + min_of(line.at[grain], lines - 1),
                      step.at[grain] + offset,
                      reverse ? is_high : is_low,
                      (reverse ? is_low : is_high) && exists,
                      exists,
                      (in_run + 1) % kGrain == 0,
                      line.at[grain]};
    };
  }
};

template <class Op, class Shape>
using Rows = RowsKernel<Op, Shape, false>;
template <class Op, class Shape>
using PackedRows = RowsKernel<Op, Shape, true>;

}  // namespace jaxscan::cuda
