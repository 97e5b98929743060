// Finds the prefix of a tile for the general kernel. Each run of threads waits for one node of the
// tree, and the first run folds them.
#pragma once

#include "cuda/block/scan.h"
#include "cuda/grid/published.h"

namespace jaxscan::cuda {

template <class Op>
struct LookbackTree {
  using State = StateOf<Op>;

  const Op& op;
  const Grid& grid;
  u32 line_group;
  const ThreadCoord& coord;
  bool has_column;

  // Returns whether this thread is the one that holds its column's totals.
  JAXSCAN_DEVICE bool leads() const { return has_column && coord.run == 0; }

  JAXSCAN_DEVICE PublishedNodes<State> nodes() const { return {grid, line_group}; }

  JAXSCAN_DEVICE void publish(int level, u32 node, State state) const {
    if (leads()) nodes().publish(nodes().find(level, node, coord.column), state);
  }

  // Each run of threads waits for a node, unless its level is negative, and leaves it in
  // `exchange`. Every thread must call it.
  JAXSCAN_DEVICE void fetch(int level, u32 node) const {
    barrier();  // `exchange` is free.
    if (has_column && level >= 0) {
      const u64* words = nodes().find(level, node, coord.column);
      exchange<State>()[thread_index()] = nodes().template await<1>(words, 0, 1).at[0];
    }
    barrier();  // The nodes have arrived.
  }

  // Fetches the left siblings of a tile's ancestors, one after another, for as many of the levels
  // from `level` to `end` as there are runs for. Returns the first level that is left.
  JAXSCAN_DEVICE int fetch_siblings(u32 tile, int level, int end) const {
    int my_level = -1;
    u32 my_node = 0;
    JAXSCAN_UNROLL(1)
    for (int taken = 0; level < end; ++level) {
      const bool is_later = coord.run >= taken;
      taken += grid.tree.left_siblings(tile, level);
      if (taken * grid.thread_columns > grid.threads) break;
      if (is_later && coord.run < taken) {
        my_level = level;
        my_node = u32(grid.tree.node(tile, level)) - (taken - coord.run);
      }
    }
    fetch(my_level, my_node);
    return level;
  }

  // Returns the fold of what `count` runs have fetched, in the leading threads.
  JAXSCAN_DEVICE State fold(int first_run, int count) const {
    const State* states = exchange<State>() + (first_run * grid.thread_columns + coord.column);
    constexpr int kUnroll = kIsNarrow<State> ? 4 : 1;
    // There are at most 31 states to fold, and for so few, shorter blocks round less.
    Accumulator<State, min_of(kBlockSteps<Op>, 6)> result;
    if (leads()) {
      result.total = *states;
      JAXSCAN_UNROLL(kUnroll)
      for (int i = 1; i < count; ++i) result.add(op, states[i * grid.thread_columns]);
    }
    return result.total;
  }

  // Returns the total of the tiles before `tile` in every thread, or anything for the first tile.
  // If `publishes` is set, it also publishes the nodes that end with this tile. Unless the total is
  // `wanted`, that is all it does. Every thread must call it.
  JAXSCAN_DEVICE State prefix(u32 tile, State total, bool publishes, bool wanted) const {
    State result{};
    bool started = false;
    JAXSCAN_UNROLL(1)
    for (int level = 0, fetched = 0, run = 0; level < grid.levels; ++level) {
      const u32 node = u32(grid.tree.node(tile, level));
      const int siblings = grid.tree.left_siblings(tile, level);
      // Publish before waiting, or each group would wait on the one before it.
      if (publishes) publish(level, node, total);
      publishes &= siblings == grid.tree.radix() - 1;
      if (!publishes && !wanted) return result;
      if (siblings == 0) continue;
      // Each fetch is a round trip to the L2, so one that holds up no other tile takes many levels.
      if (level >= fetched) {
        fetched = fetch_siblings(tile, level, publishes ? level + 1 : grid.levels);
        run = 0;
      }
      const State left = fold(run, siblings);
      run += siblings;
      if (!leads()) continue;
      if (publishes) total = op.combine(left, total);
      result = select(started, op.combine(left, result), left);
      started = true;
    }
    // Only a leading thread reads the entry that it replaces.
    if (leads()) exchange<State>()[coord.column] = result;
    barrier();
    return has_column ? exchange<State>()[coord.column] : result;
  }
};

}  // namespace jaxscan::cuda
