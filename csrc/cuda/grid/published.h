// Blocks hand totals to one another through the tree of core/tree.h in scratch.
//
// Why this is right with relaxed atomics and no fence:
//
// - A state is cut into 32-bit pieces. Each goes in a 64-bit word of its own with a ready bit, so
//   data and flag are one location, and no order between locations is needed.
// - A word is written once in a call, by one thread. The store and the loads are aligned, of one
//   size, relaxed and of device scope, so the PTX memory model calls them morally strong. Such
//   accesses do not tear: a load sees the word as it was cleared, or as it was published.
// - The clearing is earlier work on the same stream, so it is complete before the kernel starts,
//   and no word of an earlier call can be taken for ready. two_pass needs no clearing: it reads
//   only words that an earlier launch on that stream has written.
// - Nothing else passes between blocks. They read operands, and write disjoint parts of results.
//
// Why it cannot deadlock: a block waits only for nodes made of earlier tiles of its line group, and
// the last tile of a node publishes it. Those tiles have lower tickets. A ticket is drawn by a
// block that is already running, and a running block keeps its place until it exits, so the lowest
// unfinished ticket can always finish. CUDA promises no order of blockIdx, so that would not do.
#pragma once

#include "cuda/parameters.h"
#include "cuda/port.h"

namespace jaxscan::cuda {

inline constexpr u64 kReady = 1ull << 32;
inline constexpr u64 kHoldsReset = 1ull << 33;

// This is a block's first tile. Tasks run across the line groups first, so the tiles that a block
// waits for started long before it.
struct Task {
  u32 line_group;
  u32 tile;

  // Every thread must call it. A ticket passes through the first word of shared memory.
  JAXSCAN_DEVICE Task(const Grid& grid, bool draws_ticket) {
    u32 number = block_index();
    if (draws_ticket) {
      u32* ticket = reinterpret_cast<u32*>(shared_memory());
      if (thread_index() == 0) *ticket = fetch_increment(grid.ticket);
      barrier();
      number = *ticket;
    }
    line_group = number % grid.line_groups;
    tile = grid.first_tile + number / grid.line_groups;
  }
};

// This is the tree of one line group. Each level holds its complete nodes, as
// [node][piece][column].
template <class State>
struct PublishedNodes {
  using Payload = decltype(State::second);
  static constexpr int kPieces = sizeof(Payload) / 4;  // A state has no leaf narrower than this.
  using Pieces = Tuple<u32, kPieces>;

  const Grid& grid;
  u32 line_group;

  JAXSCAN_DEVICE int node_stride() const { return kPieces * grid.tile_columns; }

  // Returns the first word of a state.
  JAXSCAN_DEVICE u64* find(int level, u32 node, int column) const {
    JAXSCAN_UNROLL(1)
    for (int below = 0; below < level; ++below) node += u32(grid.tree.node(grid.tiles, below));
    return grid.words + ((i64(line_group) * grid.nodes + node) * node_stride() + column);
  }

  JAXSCAN_DEVICE void publish(u64* to, State state) const {
    const Pieces pieces = reinterpret<Pieces>(state.second);
    for_each_index<kPieces>([&](int i) {
      store_relaxed(to + i * grid.tile_columns,
                    pieces.at[i] | kReady | (state.first ? kHoldsReset : 0));
    });
  }

  // Waits for `count` states that start `stride` words apart, in one round trip if they are ready.
  // The rest of the result is zeros.
  template <int kMost>
  JAXSCAN_DEVICE Tuple<State, kMost> await(const u64* from, int stride, int count) const {
    for (Tuple<State, kMost> states{};; back_off()) {
      bool are_ready = true;
      repeat<kMost>([&](int which) {
        if (which >= count) return;
        Pieces pieces;
        u64 flags = ~0ull;
        for_each_index<kPieces>([&](int i) {
          const u64 word = load_relaxed(from + which * stride + i * grid.tile_columns);
          pieces.at[i] = u32(word);
          flags &= word;
        });
        are_ready &= (flags & kReady) != 0;
        states.at[which] = {(flags & kHoldsReset) != 0, reinterpret<Payload>(pieces)};
      });
      if (are_ready) return states;
    }
  }
};

}  // namespace jaxscan::cuda
