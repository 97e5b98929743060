// Scans a line in order in one thread, straight from global memory. Kernels do that for the lines
// that core/range_check.h flags.
#pragma once

#include "core/range_check.h"
#include "cuda/block/tile.h"
#include "cuda/block/words.h"
#include "cuda/thread/arrays.h"

namespace jaxscan::cuda {

// This is the `io` of core/operator.h, at one element in global memory.
template <int kSlots>
struct GlobalCursor {
  Arrays arrays;
  i64 step;  // It counts in memory order.
  char* addresses[kSlots];

  JAXSCAN_DEVICE GlobalCursor(const Arrays& arrays, i64 line, i64 column)
      : arrays(arrays), step(arrays.reverse() ? arrays.grid.length - 1 : 0) {
    JAXSCAN_UNROLL(kSlots)
    for (int slot = 0; slot < kSlots; ++slot) {
      const Buffer& buffer = arrays.buffers[slot];
      addresses[slot] =
          buffer.data + (line_offset(arrays.grid, buffer, line) +
                         column_offset(arrays.grid, buffer, column) + step * buffer.step_stride);
    }
  }

  JAXSCAN_DEVICE void advance() {
    step += get_direction();
    JAXSCAN_UNROLL(kSlots)
    for (int slot = 0; slot < kSlots; ++slot) {
      addresses[slot] += get_direction() * arrays.buffers[slot].step_stride;
    }
  }

  JAXSCAN_DEVICE bool has(auto slot) const { return arrays.has(slot); }
  JAXSCAN_DEVICE bool reset() const { return load(Resets{}); }
  JAXSCAN_DEVICE bool is_last() const {
    return step == (arrays.reverse() ? 0 : arrays.grid.length - 1);
  }
  JAXSCAN_DEVICE bool reaches_last() const { return is_last(); }

  template <class State>
  static JAXSCAN_DEVICE State splat(State state) {
    return state;
  }

  template <class Index>
  JAXSCAN_DEVICE Index position(Index) const {
    return Index(step);
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> load(Slot slot, i64 byte_offset = 0) const {
    const char* address = addresses[Slot::kSlot] + byte_offset;
    if constexpr (kIsWords<typename Slot::Type>) {
      return load_words<typename Slot::Type>(address);
    } else {
      if (!has(slot)) return {};
      Held<Slot> held;
      arrays.with_bits_of(
          slot, [&](auto bits) { held = arrays.hold(slot, load_global<decltype(bits)>(address)); });
      return arrays.decode(slot, held);
    }
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> load_next(Slot slot) const {
    return load(slot, is_last() ? 0 : get_direction() * arrays[slot].step_stride);
  }

  template <class Slot>
  JAXSCAN_DEVICE void store(Slot slot, const ValueOf<Slot>& value) const {
    if constexpr (kIsWords<typename Slot::Type>) {
      store_words<typename Slot::Type>(addresses[Slot::kSlot], value);
    } else if (has(slot)) {
      arrays.with_bits_of(slot, [&](auto bits) {
        const Tuple<Held<Slot>, 1> result{{value}};
        store_aligned(addresses[Slot::kSlot], arrays.encode<decltype(bits)>(slot, result));
      });
    }
  }

 private:
  JAXSCAN_DEVICE int get_direction() const { return arrays.reverse() ? -1 : 1; }
};

// A column mask has this bit for a column of a tile.
JAXSCAN_DEVICE u32 get_column_bit(int column) { return 1u << column % 32; }

// Scans again each column of a line group for which `is_flagged(column)` is true. `thread_count`
// threads share the work, and the group's earlier stores must be ordered before the call.
template <class Op>
JAXSCAN_DEVICE void rescan_line_group(const Arrays& arrays, i64 first_line, i64 first_column,
                                      int thread, int thread_count, auto is_flagged) {
  const Grid& grid = arrays.grid;
  const int line_count = int(min_of<i64>(grid.tile_lines, grid.lines - first_line));
  const int column_count = int(min_of<i64>(grid.tile_columns, grid.inner - first_column));
  JAXSCAN_UNROLL(1)
  for (int i = thread; i < line_count * column_count; i += thread_count) {
    if (!is_flagged(i % column_count)) continue;
    GlobalCursor<Op::Operands::kSize> io(arrays, first_line + i / column_count,
                                         first_column + i % column_count);
    scan_in_order(Op{arrays.options()}, io, stores_before<Op>(arrays.options()), grid.length,
                  [&] { io.advance(); });
  }
}

// Returns the union of several threads' column masks. `is_any(flag)` is their collective `or`.
JAXSCAN_DEVICE u32 join_column_masks(u32 own_mask, auto is_any) {
  if (!is_any(own_mask != 0)) return 0;
  u32 mask = 0;
  JAXSCAN_UNROLL(1)
  for (u32 bit = 1; bit != 0; bit <<= 1) mask |= is_any((own_mask & bit) != 0) ? bit : 0;
  return mask;
}

}  // namespace jaxscan::cuda
