// This is the general kernel. Each operator has one, which serves every layout, strategy and
// option. A block keeps its tile in shared memory.
#pragma once

#include "cuda/block/staging.h"
#include "cuda/grid/lookback_tree.h"
#include "cuda/grid/range_flags.h"

namespace jaxscan::cuda {

template <class Op>
JAXSCAN_DEVICE void gather_node(const Op& op, const Grid& grid, u32 line_group, u32 node) {
  const ThreadCoord coord(grid);
  const LookbackTree<Op> tree{op, grid, line_group, coord,
                              coord.column < Tile(grid, line_group, 0).columns};
  const int radix = grid.tree.radix();
  tree.fetch(coord.run < radix ? grid.level : -1, node * radix + coord.run);
  // The last child joins the fold of the others, as it does in a chained scan, for the same bits.
  const StateOf<Op> left = tree.fold(0, radix - 1);
  tree.publish(grid.level + 1, node, op.combine(left, tree.fold(radix - 1, 1)));
}

template <class Op>
using Carry = Accumulator<StateOf<Op>, kBlockSteps<Op>>;

// In a serial scan, `carry` is the total of the tiles before this one, and this tile is added to
// it. Returns the mask of the thread's columns that need a sequential scan.
template <class Op, int kSlots>
JAXSCAN_DEVICE u32 scan_tile(const Op& op, const Grid& grid, const Buffers<kSlots>& buffers,
                             u32 line_group, u32 index, Carry<Op>& carry) {
  using State = StateOf<Op>;
  const Tile tile(grid, line_group, index);
  move_tile<false, Op>(tile, buffers);
  const ThreadCoord coord(grid);
  const int runs = ceil_div(tile.rows, grid.run);
  const bool cuts_lines = grid.tiles > 1 || (runs > 1 && grid.run % tile.steps != 0);
  wait_for_copies();
  barrier();  // The tile is in shared memory.

  // Find the state before each thread's run, unless every run is whole lines.
  const bool has_column = coord.column < tile.columns, active = has_column && coord.run < runs;
  const bool stores = !kReduces<Op> || tile.ends_line();
  State state{};
  if (cuts_lines) {
    if (active) thread_scan<false>(op, tile, buffers.slots, coord.run, coord.column, state);
    block_scan(op, grid, coord, active, runs, state);
    State total{};
    if (has_column) total = exchange<State>()[(runs - 1) * grid.thread_columns + coord.column];
    if (active && coord.run > 0) state = exchange<State>()[thread_index() - grid.thread_columns];

    const LookbackTree<Op> tree{op, grid, line_group, coord, has_column};
    if (grid.phase == Phase::kReduce) {
      tree.publish(0, index, total);
      return 0;
    }
    if (grid.phase != Phase::kSerial) {
      barrier();  // `exchange` is read.
      carry.total = tree.prefix(index, total, grid.phase == Phase::kChained, stores);
    }
    if (index > 0) {
      state = select(coord.run > 0, op.combine(carry.total, state), carry.total);
      carry.add(op, total);
    } else {
      carry.total = total;
    }
  }

  // A reduction takes a run again only if a line ends in it.
  const bool has_result =
      !kReduces<Op> || (stores && coord.run * grid.run % tile.steps + grid.run >= tile.steps);
  u32 flagged_columns = 0;
  JAXSCAN_UNROLL(1)
  for (int column = coord.column; active && has_result && column < tile.columns;
       column += grid.thread_columns) {
    if (thread_scan<true>(op, tile, buffers.slots, coord.run, column, state)) {
      flagged_columns |= get_column_bit(column);
    }
  }
  if (kReduces<Op> && grid.tile_lines == 1) return 0;
  barrier();  // The results are in shared memory.
  move_tile<true, Op>(tile, buffers);
  return flagged_columns;
}

// This many threads must fit on a multiprocessor, which caps each at 80, 96, 128 or 255 registers.
// The need grows with the state, its accumulators and the operands. No built-in spills.
template <class Op>
inline constexpr int kWeight = sizeof(StateOf<Op>) + 2 * Op::Operands::kSize;
template <class Op>
inline constexpr int kResidentThreads = kWeight<Op> > 64                              ? kMaxThreads
                                        : kWeight<Op> > 30                            ? 512
                                        : kAccumulates<Op> || sizeof(StateOf<Op>) > 8 ? 640
                                                                                      : 768;

template <class Op>
struct General {
  static constexpr int kSlots = Op::Operands::kSize, kThreads = kResidentThreads<Op>, kBlocks = 1;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    scan_with_range_check<Op>({grid, buffers.slots}, [&] { return scan_tiles(grid, buffers); });
  }

  static JAXSCAN_DEVICE FlaggedColumns scan_tiles(const Grid& grid,
                                                  const Buffers<kSlots>& buffers) {
    const Op op{grid.options};
    // The barrier after the tile's copies comes before the ticket's place is written again.
    const Task task(grid, grid.phase == Phase::kChained);
    u32 index = task.tile;
    if (grid.phase == Phase::kGather) {
      gather_node(op, grid, task.line_group, index);
      return {};
    }

    u32 mask = 0;
    for (Carry<Op> carry;;) {
      mask |= scan_tile(op, grid, buffers, task.line_group, index, carry);
      if (grid.phase != Phase::kSerial || ++index == grid.tiles) {
        return {task.line_group, mask, ThreadCoord(grid).column / 32 * 32};
      }
      barrier();  // The results have left shared memory.
    }
  }
};

}  // namespace jaxscan::cuda
