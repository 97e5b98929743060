// Finds the prefix of a tile for a family. Each level of the tree has a warp, which folds the left
// siblings of the tile's ancestor there, so the levels take their round trips to memory together.
#pragma once

#include "cuda/block/shared_states.h"
#include "cuda/grid/published.h"
#include "cuda/warp/lanes.h"

namespace jaxscan::cuda {

// In a panel each lane has a column, and waits for all its siblings, of which there are at most 3.
// In a slab every lane has all kColumns, and waits for one sibling.
template <class Op, int kWarps, int kColumns, bool kIsPanel>
struct WarpLookback {
  using State = StateOf<Op>;
  using States = Tuple<State, kColumns>;

  const Op& op;
  const Grid& grid;
  Task task;
  int first_shared;  // The folds go in the shared states from here, as [level][column].

  // Returns whether the tile needs its prefix. A reduction needs it only in its last tile.
  JAXSCAN_DEVICE bool is_wanted() const { return !kReduces<Op> || task.tile == grid.tiles - 1; }

  // Publishes the nodes that end with this tile, and shares the folds that its prefix is made of.
  // Every warp must call it. Only the first needs to have the tile's total.
  JAXSCAN_DEVICE void exchange(int warp, States total) const {
    // The tile is the last one of its ancestors up to this level, so it publishes them.
    int top = 0;
    while (siblings(top) == grid.tree.radix() - 1) ++top;
    // The first warp takes those levels, for each needs the one below. The rest go round the warps.
    JAXSCAN_UNROLL(1)
    for (int level = warp ? top + warp : 0; level < grid.levels;
         level += level < top ? 1 : kWarps) {
      // Publish before waiting, or each node would wait on the one before it.
      if (level <= top) publish(level, total);
      if (siblings(level) == 0 || (level >= top && !is_wanted())) continue;
      const States left = fold_siblings(level);
      repeat<kColumns>([&](int column) {
        if (leads()) SharedStates<State>{grid}.put(shared_index(level, column), left.at[column]);
        if (level < top) total.at[column] = op.combine(left.at[column], total.at[column]);
      });
    }
  }

  // Puts the earlier tiles in front of a prefix. There must be a barrier after `exchange`. Without
  // resets only the earliest fold has a flag, and nothing comes before it for the flag to drop.
  JAXSCAN_DEVICE void prepend_tiles(Prefix<State>& prefix, int column, bool has_resets) const {
    JAXSCAN_UNROLL(1)
    for (u32 node = task.tile, level = 0; node > 0; node >>= grid.tree.radix_bits, ++level) {
      if (node & (grid.tree.radix() - 1)) {
        prefix.prepend(op, SharedStates<State>{grid}.get(shared_index(level, column), has_resets));
      }
    }
  }

 private:
  JAXSCAN_DEVICE int siblings(int level) const { return grid.tree.left_siblings(task.tile, level); }
  JAXSCAN_DEVICE u32 node(int level) const { return u32(grid.tree.node(task.tile, level)); }
  JAXSCAN_DEVICE PublishedNodes<State> nodes() const { return {grid, task.line_group}; }
  JAXSCAN_DEVICE bool leads() const { return kIsPanel || lane_index() == 0; }
  JAXSCAN_DEVICE int first_column() const { return kIsPanel ? lane_index() : 0; }

  JAXSCAN_DEVICE int shared_index(int level, int column) const {
    return first_shared + level * (kIsPanel ? kWarp : kColumns) + first_column() + column;
  }

  JAXSCAN_DEVICE void publish(int level, const States& total) const {
    if (!leads()) return;
    u64* words = nodes().find(level, node(level), first_column());
    repeat<kColumns>([&](int column) { nodes().publish(words + column, total.at[column]); });
  }

  JAXSCAN_DEVICE States fold_siblings(int level) const {
    const int count = siblings(level), stride = nodes().node_stride();
    const u64* words = nodes().find(level, node(level) - count, first_column());
    States folds;
    if constexpr (kIsPanel) {
      const auto each = nodes().template await<kPanelRadix - 1>(words, stride, count);
      State fold = each.at[0];
      repeat<kPanelRadix - 2>([&](int i) {
        if (i + 1 < count) fold = op.combine(fold, each.at[i + 1]);
      });
      folds.at[0] = fold;
    } else {
      const int lane = lane_index();
      folds =
          nodes().template await<kColumns>(words + lane * stride, 1, lane < count ? kColumns : 0);
      repeat<kColumns>([&](int column) {
        folds.at[column] = LaneScan<State>(op, folds.at[column]).at(count - 1);
      });
    }
    return folds;
  }
};

}  // namespace jaxscan::cuda
