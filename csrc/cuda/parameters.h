// Defines the kernels' parameters, which are plain data from the planner.
//
// The view is [lines, length, inner]. Taken together, lines and steps are its rows, and a tile is a
// box of rows and columns: several whole lines, or part of one. A tile with all the columns is a
// slab, and contiguous; one with some of them is a panel. A line group is one set of lines and
// columns, with all its tiles from the first step to the last.
#pragma once

#include "core/operator.h"
#include "core/tree.h"

namespace jaxscan::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 256;
inline constexpr int kPanelRadix = 4;  // The tree of the family for panels has at most this radix.
inline constexpr int kMaxDims = 9;     // Dimensions count after they are merged.
// Slabs are shifted by fewer elements than this, to have the same alignment in shared memory.
inline constexpr int kMaxShift = 16;

// Scratch is the ticket counter, on a cache line of its own, then any range flags, and the trees.
inline constexpr i64 kTicketBytes = 128;

enum class Phase : u8 {
  kSerial,   // A block takes a whole line group.
  kChained,  // A block takes a tile, publishes its total, and waits for those before it.
  // two_pass does the same arithmetic in separate launches, so that no block waits for another.
  kReduce,  // A block publishes its tile's total.
  kGather,  // A block publishes a node of the tree, from those of the level below.
  kFinish,  // A block scans its tile, from what has been published.
  kRescan,  // A block scans a line group's flagged columns in order (grid/range_flags.h).
};

// This says how all the step operands are stored. The first two also mean that there are no resets,
// and that nothing else is absent. A loop that can rely on that takes a quarter of the
// instructions.
enum class Storage : u8 { kUnconverted, kBFloat16, kMixed };

struct Grid {
  Options options;
  Phase phase;
  Storage storage;
  int level;       // kGather reads this level of the tree.
  u32 first_tile;  // This launch starts each line group at this tile.

  i64 lines;
  i64 length;
  i64 inner;
  // Each of the three is a range of `extents`. Only a reduction's steps can span several.
  int first_step_dim;
  int first_column_dim;
  int dims;
  i64 extents[kMaxDims];
  u64 reciprocals[kMaxDims];  // Each is (2^64 - 1) / extent.

  int tile_lines;
  int tile_steps;
  int tile_columns;
  u32 panels;  // `inner` is cut into this many.
  u32 line_groups;
  u32 tiles;  // Each line group has this many.

  // A thread takes `run` consecutive rows of a column. If a tile has more columns than the block
  // has threads, it holds whole lines, and a thread takes several columns.
  int threads;
  int thread_columns;
  int run;

  // A family's shared memory holds the ticket, this many states, and then this much for each warp.
  int shared_states;
  int warp_bytes;

  Tree tree;
  int levels;
  u32 nodes;  // The tree of a line group has this many.
  u32* ticket;
  u64* words;
};

// This says how an operand's part of a tile moves between global and shared memory.
enum class Copy : u8 {
  kNone,        // It is absent, or is per-line and does not pass through shared memory.
  kContiguous,  // It is one span of 16-byte words, and the elements at its ends.
  kWords,       // Each row moves in 16-byte words.
  kElements,    // Each row moves in words of `Buffer::word_bytes`.
  // A reduction along several dimensions works out the address of each word or element.
  kGatherWords,
  kGatherElements,
  kResults,  // It has a result for each line. Those of a tile leave together.
};

inline constexpr int kUneven = -1;

struct Buffer {
  char* data;
  i64 step_stride;  // All strides are in bytes.
  i64 line_stride;
  int column_stride;
  i64 strides[kMaxDims];  // These are used where one of the two above is kUneven.
  // The tile starts here in shared memory, before the shift, with its broadcasts expanded.
  int shared_offset;
  int element_bytes;
  // It moves in words of this size. In a family, 0 marks an array that has no stride along the
  // steps, as it is absent, per-line or broadcast.
  u8 word_bytes;
  DType type;
  Copy copy;
  bool is_output;
  bool reads_next;  // It needs one more row than the tile has.
  bool even_rows;   // A tile's rows are `step_stride` apart, even from one line to the next.
};

// CUDA gives a kernel 4 KiB of parameters, which limits its operands to this many.
inline constexpr int kMaxSlots = (4096 - sizeof(Grid)) / sizeof(Buffer);

// A family's shared memory starts with this many bytes, for the block's ticket.
inline constexpr int kTicketRoom = 16;

// Returns the bytes of shared memory up to the end of a family's states, whose flags come first.
JAXSCAN_INLINE constexpr int end_of_states(int count, int payload_bytes) {
  return kTicketRoom + ceil_div(count, 16) * 16 * (1 + payload_bytes);
}

template <int kSlots>
struct Buffers {
  Buffer slots[kSlots];
};

}  // namespace jaxscan::cuda
