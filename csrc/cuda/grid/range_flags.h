// Hands the columns that core/range_check.h flags from a block's scan to the sequential one.
//
// A block that has a whole line group scans them again itself. Blocks that share a line group count
// flags in scratch, with a word for each column, and a launch of Phase::kRescan reads those.
#pragma once

#include "cuda/thread/sequential.h"

namespace jaxscan::cuda {

struct FlaggedColumns {
  u32 line_group;
  u32 mask;  // These are one thread's flags, from `get_column_bit`.
  // Where blocks share a line group, the thread's columns start at this multiple of 32.
  int base_column = 0;
};

// Runs a block's `scan()`, which returns FlaggedColumns, and then the sequential scans.
template <class Op>
JAXSCAN_DEVICE void scan_with_range_check(const Arrays& arrays, auto scan) {
  if constexpr (!kChecksRange<Op>) {
    scan();
  } else {
    const Grid& grid = arrays.grid;
    const auto get_counter = [&](u32 line_group, int column) {
      return reinterpret_cast<u64*>(grid.ticket) +
             (kTicketBytes / sizeof(u64) + i64(line_group) * grid.tile_columns + column);
    };
    u32 mask = 0;
    if (grid.phase != Phase::kRescan) {
      const FlaggedColumns flagged = scan();
      if (grid.phase != Phase::kSerial) {
        JAXSCAN_UNROLL(1)
        for (u32 bits = flagged.mask, column = flagged.base_column; bits; bits >>= 1, ++column) {
          if (bits & 1)
            fetch_increment(reinterpret_cast<u32*>(get_counter(flagged.line_group, column)));
        }
        return;
      }
      mask = join_column_masks(flagged.mask, [](bool flag) { return barrier_or(flag); });
      if (mask == 0) return;
    }
    const u32 line_group = block_index();
    const auto is_flagged = [&](int column) {
      return (mask ? mask & get_column_bit(column)
                   : load_relaxed(get_counter(line_group, column))) != 0;
    };
    rescan_line_group<Op>(arrays, i64(line_group / grid.panels) * grid.tile_lines,
                          i64(line_group % grid.panels) * grid.tile_columns, thread_index(),
                          grid.threads, is_flagged);
  }
}

}  // namespace jaxscan::cuda
