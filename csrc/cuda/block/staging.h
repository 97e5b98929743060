// Moves a tile between global and shared memory. Consecutive threads move consecutive bytes, and
// nothing here depends on the operator.
#pragma once

#include "cuda/block/tile.h"
#include "cuda/thread/accesses.h"

namespace jaxscan::cuda {

template <bool kOutward>
struct Mover {
  const Tile& tile;
  const Buffer& buffer;
  int first_row;
  int end_row;

  JAXSCAN_DEVICE char* in_shared(int row, int column) const {
    return shared_memory() +
           (buffer.shared_offset + tile.element(row, column) * buffer.element_bytes);
  }

  JAXSCAN_DEVICE char* in_global(i64 line, int step) const {
    return buffer.data + (line_offset(tile.grid, buffer, tile.first_line() + line) +
                          (tile.first_step() + step) * buffer.step_stride);
  }

  JAXSCAN_DEVICE void contiguous() const {
    char* shared = in_shared(first_row, 0);
    char* global = in_global(0, first_row);
    const int bytes = (end_row - first_row) * tile.columns * buffer.element_bytes;
    const int head = min_of(bytes, int(-reinterpret_cast<u64>(global) % 16));
    const int tail = head + (bytes - head) / 16 * 16;
    // Threads take turns from a cache line's start, so that warps move whole sectors.
    int word = thread_index() - int((reinterpret_cast<u64>(global) + head) % 128 / 16);
    if (word < 0) word += tile.grid.threads;
    JAXSCAN_UNROLL(4)
    for (int at = head + 16 * word; at < tail; at += 16 * tile.grid.threads) {
      move<kOutward, 16>(shared + at, global + at);
    }
    JAXSCAN_UNROLL(1)
    for (int edge = thread_index() * buffer.word_bytes; edge < head + bytes - tail;
         edge += tile.grid.threads * buffer.word_bytes) {
      const int at = edge < head ? edge : edge + tail - head;
      with_word_size(buffer.word_bytes,
                     [&](auto size) { move<kOutward, size.value>(shared + at, global + at); });
    }
  }

  // A thread stays in one column, so that it works out that column's offset once.
  template <int kBytes>
  JAXSCAN_DEVICE void by_rows() const {
    const int row_bytes = tile.columns * buffer.element_bytes;
    const int lanes = min_of(row_bytes / kBytes, tile.grid.threads);
    const int jump = tile.grid.threads / lanes;
    if (thread_index() >= lanes * jump) return;
    const int shared_jump = jump * tile.grid.tile_columns * buffer.element_bytes;
    JAXSCAN_UNROLL(1)
    for (int at = thread_index() % lanes * kBytes; at < row_bytes; at += lanes * kBytes) {
      const int column = at / buffer.element_bytes;
      const i64 offset = column_offset(tile.grid, buffer, tile.first_column() + column) +
                         (at - column * buffer.element_bytes);
      int row = first_row + thread_index() / lanes;
      char* shared = in_shared(row, 0) + at;
      if (kOutward || buffer.even_rows) {
        char* global = in_global(0, row) + offset;
        JAXSCAN_UNROLL(4)
        for (; row < end_row; row += jump, shared += shared_jump) {
          move<kOutward, kBytes>(shared, global);
          global += jump * buffer.step_stride;
        }
      } else {
        JAXSCAN_UNROLL(1)
        for (; row < end_row; row += jump, shared += shared_jump) {
          move<kOutward, kBytes>(shared, in_global(row / tile.steps, row % tile.steps) + offset);
        }
      }
    }
  }

  template <int kBytes>
  JAXSCAN_DEVICE void gathered() const {
    const Grid& grid = tile.grid;
    const int width = kBytes / buffer.element_bytes;
    JAXSCAN_UNROLL(1)
    for (u32 at = thread_index() * width; at < u32(tile.rows * tile.columns);
         at += grid.threads * width) {
      const u32 row = tile.columns == 1 ? at : at / tile.columns, column = at - row * tile.columns;
      const u32 line = tile.lines == 1 ? 0 : row / tile.steps, step = row - line * tile.steps;
      move<kOutward, kBytes>(
          in_shared(row, column),
          buffer.data + (line_offset(grid, buffer, tile.first_line() + line) +
                         unravel(grid, buffer, grid.first_step_dim, grid.first_column_dim,
                                 tile.first_step() + step) +
                         column_offset(grid, buffer, tile.first_column() + column)));
    }
  }

  // Writes the results of the tile's lines, which lie in shared memory as [line][column].
  JAXSCAN_DEVICE void results() const {
    const int line_bytes = tile.columns * buffer.element_bytes;
    JAXSCAN_UNROLL(1)
    for (int at = thread_index() * buffer.word_bytes; at < tile.lines * line_bytes;
         at += tile.grid.threads * buffer.word_bytes) {
      char* shared = shared_memory() + buffer.shared_offset + at;
      char* global = buffer.data + tile.first_line() * line_bytes + at;
      with_word_size(buffer.word_bytes, [&](auto size) { move<true, size.value>(shared, global); });
    }
  }
};

// Starts the copies of every input, or writes every output.
template <bool kOutward, class Op, int kSlots>
JAXSCAN_DEVICE void move_tile(const Tile& tile, const Buffers<kSlots>& buffers) {
  JAXSCAN_UNROLL(1)
  for (int slot = 0; slot < kSlots; ++slot) {
    const Buffer& buffer = buffers.slots[slot];
    if (buffer.copy == Copy::kNone || buffer.is_output != kOutward) continue;
    const bool halo = !kOutward && buffer.reads_next && !tile.ends_line();
    const bool reverse = tile.grid.options.reverse;
    const Mover<kOutward> mover{tile, buffer, -int(halo && reverse),
                                tile.rows + int(halo && !reverse)};
    if (kOutward && (kReduces<Op> || buffer.copy == Copy::kResults)) {
      mover.results();
    } else if (buffer.copy == Copy::kContiguous) {
      mover.contiguous();
    } else if (kReduces<Op> && !kIsGenerated<Op> && buffer.copy >= Copy::kGatherWords) {
      with_word_size(buffer.copy == Copy::kGatherWords ? 16 : buffer.element_bytes,
                     [&](auto size) { mover.template gathered<size.value>(); });
    } else {
      with_word_size(buffer.copy == Copy::kWords ? 16 : buffer.word_bytes,
                     [&](auto size) { mover.template by_rows<size.value>(); });
    }
  }
}

}  // namespace jaxscan::cuda
