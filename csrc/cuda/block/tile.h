// Locates a tile and its elements.
#pragma once

#include "cuda/parameters.h"
#include "cuda/port.h"

namespace jaxscan::cuda {

// Returns the offset of a flat index over dimensions [first, end). A 64-bit division would take so
// many registers that kernels spill.
JAXSCAN_DEVICE i64 unravel(const Grid& grid, const Buffer& buffer, int first, int end, u64 index) {
  i64 offset = 0;
  JAXSCAN_UNROLL(1)
  for (int d = end - 1; d >= first; --d) {
    u64 quotient = multiply_high(index, grid.reciprocals[d]);  // It is at most 1 too small.
    quotient += index - quotient * grid.extents[d] >= u64(grid.extents[d]);
    offset += i64(index - quotient * grid.extents[d]) * buffer.strides[d];
    index = quotient;
  }
  return offset;
}

// Offsets are in bytes.
JAXSCAN_DEVICE i64 line_offset(const Grid& grid, const Buffer& buffer, i64 line) {
  if (buffer.line_stride != kUneven) return line * buffer.line_stride;
  return unravel(grid, buffer, 0, grid.first_step_dim, line);
}

JAXSCAN_DEVICE i64 column_offset(const Grid& grid, const Buffer& buffer, i64 column) {
  if (buffer.column_stride != kUneven) return column * buffer.column_stride;
  return unravel(grid, buffer, grid.first_column_dim, grid.dims, column);
}

// Rows count in memory order. Only `index` is in scan order.
struct Tile {
  const Grid& grid;
  u32 index;
  u32 line_tile;
  u32 panel;
  int lines;
  int steps;
  int rows;
  int columns;
  int shift;

  JAXSCAN_DEVICE Tile(const Grid& grid, u32 line_group, u32 index)
      : grid(grid),
        index(index),
        line_tile(line_group / grid.panels),
        panel(line_group % grid.panels) {
    steps = int(min_of<i64>(grid.tile_steps, grid.length - first_step()));
    lines = int(min_of<i64>(grid.tile_lines, grid.lines - first_line()));
    rows = lines * steps;
    columns = int(min_of<i64>(grid.tile_columns, grid.inner - first_column()));
    const u32 first_row = u32(first_line()) * u32(grid.length) + u32(first_step());
    shift = grid.panels == 1 ? int(first_row * u32(grid.inner) % kMaxShift) : 0;
  }

  JAXSCAN_DEVICE i64 first_line() const { return i64(line_tile) * grid.tile_lines; }
  JAXSCAN_DEVICE i64 first_column() const { return i64(panel) * grid.tile_columns; }
  JAXSCAN_DEVICE i64 first_step() const {
    return i64(grid.options.reverse ? grid.tiles - 1 - index : index) * grid.tile_steps;
  }
  JAXSCAN_DEVICE bool starts_line() const { return index == 0; }
  JAXSCAN_DEVICE bool ends_line() const { return index == grid.tiles - 1; }

  // Returns an element's index in shared memory, which is the same for every operand.
  JAXSCAN_DEVICE int element(int row, int column) const {
    return shift + row * grid.tile_columns + column;
  }
};

}  // namespace jaxscan::cuda
