// A cursor is the `io` of core/operator.h in a CUDA thread. It points at one element of a tile in
// shared memory.
#pragma once

#include "core/half.h"
#include "cuda/block/tile.h"
#include "cuda/block/words.h"

namespace jaxscan::cuda {

template <Storage kStorage>
struct Cursor {
  const Tile& tile;
  const Buffer* buffers;
  int column;
  int line;  // This and `step` count within the tile, in scan order.
  int step;
  int element;
  bool is_flagged = false;  // A step so far needs a sequential scan (core/range_check.h).

  // It starts at the tile's row number `row` in scan order.
  JAXSCAN_DEVICE Cursor(const Tile& tile, const Buffer* buffers, int row, int column)
      : tile(tile),
        buffers(buffers),
        column(column),
        line(tile.lines == 1 ? 0 : row / tile.steps),
        step(row - line * tile.steps),
        element(tile.element(reverse() ? tile.rows - 1 - row : row, column)) {}

  // With kWraps, a line's last step is followed by the next line's first.
  template <bool kWraps>
  JAXSCAN_DEVICE void advance() {
    element += pitch();
    if (++step == tile.steps && kWraps) {
      step = 0;
      ++line;
    }
  }

  JAXSCAN_DEVICE bool is_first() const { return step == (tile.starts_line() ? 0 : -1); }
  JAXSCAN_DEVICE bool is_last() const { return step == (tile.ends_line() ? tile.steps - 1 : -1); }
  JAXSCAN_DEVICE bool reaches_last() const { return is_last(); }
  JAXSCAN_DEVICE bool reset() const { return kStorage == Storage::kMixed && load(Resets{}); }

  // The result must not be `auto`: nvcc's host pass would deduce void, and it needs the state's
  // type.
  template <class State>
  static JAXSCAN_DEVICE State splat(State state) {
    return state;
  }

  template <class Index>
  JAXSCAN_DEVICE Index position(Index) const {
    return Index(tile.first_step()) + Index(reverse() ? tile.steps - 1 - step : step);
  }

  template <class Slot>
  JAXSCAN_DEVICE bool has(Slot) const {
    return buffers[Slot::kSlot].type != DType::kAbsent;
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> load(Slot slot, int ahead = 0) const {
    using T = typename Slot::Type;
    if constexpr (kIsWords<T>) {
      return is_per_line(Slot::kRole) ? load_words<T>(line_address(slot))
                                      : unpack(load_shared<T>(staged_address(slot, ahead)));
    } else if constexpr (is_per_line(Slot::kRole)) {
      return has(slot) ? load_global<T>(line_address(slot)) : T{};
    } else if constexpr (kSame<T, bool>) {
      return has(slot) && staged<u8>(slot, ahead) != 0;
    } else {
      const DType type = stored(slot);
      if (type == Slot::kType) return staged<T>(slot, ahead);
      if constexpr (converts(Slot::kRole, Slot::kType, DType::kBF16)) {
        if (type == DType::kBF16) return BFloat16::widen(u32(staged<u16>(slot, ahead)));
        if (type == DType::kF16) return widen_float16(staged<u16>(slot, ahead));
      } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kBool)) {
        if (type == DType::kBool) return T(staged<u8>(slot, ahead));
      }
      return T{};
    }
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> load_next(Slot slot) const {
    static_assert(Slot::kReadsNext);
    return load(slot, is_last() ? 0 : pitch());
  }

  template <class Slot>
  JAXSCAN_DEVICE void store(Slot slot, const ValueOf<Slot>& value) const {
    using T = typename Slot::Type;
    const DType type = stored(slot);
    if constexpr (is_per_line(Slot::kRole)) {
      store_result(slot, value);
    } else if constexpr (kIsWords<T>) {
      store_shared(staged_address(slot, 0), pack<T>(value));
    } else if (type == Slot::kType) {
      stage(slot, value);
    } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kBF16)) {
      if (type == DType::kBF16) stage(slot, narrow_bfloat16(value));
      if (type == DType::kF16) stage(slot, narrow_float16(value));
    } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kI32)) {
      if (type == DType::kI32) stage(slot, i32(value));
    }
  }

 private:
  template <class Slot>
  JAXSCAN_DEVICE void store_result(Slot slot, const ValueOf<Slot>& value) const {
    using T = typename Slot::Type;
    const Buffer& buffer = buffers[Slot::kSlot];
    if (buffer.copy == Copy::kResults) {
      const int index = line_in_memory() * tile.columns + column;
      store_shared(shared_memory() + buffer.shared_offset + index * sizeof(T), pack<T>(value));
    } else if constexpr (kIsWords<T>) {
      store_words<T>(line_address(slot), value);
    } else if (has(slot)) {
      store_global(line_address(slot), value);
    }
  }

  JAXSCAN_DEVICE int line_in_memory() const { return reverse() ? tile.lines - 1 - line : line; }

  template <class Slot>
  JAXSCAN_DEVICE DType stored(Slot) const {
    if (kStorage == Storage::kUnconverted) return Slot::kType;
    if (kStorage == Storage::kBFloat16)
      return Slot::kType == DType::kF32 ? DType::kBF16 : Slot::kType;
    return buffers[Slot::kSlot].type;
  }

  JAXSCAN_DEVICE bool reverse() const { return tile.grid.options.reverse; }
  JAXSCAN_DEVICE int pitch() const {
    return reverse() ? -tile.grid.tile_columns : tile.grid.tile_columns;
  }

  // An output may overwrite an input of another type. Both go as words, which may alias.
  template <int kBytes, class Slot>
  JAXSCAN_DEVICE Word<kBytes>* words(Slot) const {
    return reinterpret_cast<Word<kBytes>*>(shared_memory() + buffers[Slot::kSlot].shared_offset);
  }

  template <class Slot>
  JAXSCAN_DEVICE char* staged_address(Slot, int ahead) const {
    return shared_memory() + (buffers[Slot::kSlot].shared_offset +
                              (element + ahead) * int(sizeof(typename Slot::Type)));
  }

  template <class T>
  JAXSCAN_DEVICE T staged(auto slot, int ahead) const {
    return reinterpret<T>(words<sizeof(T)>(slot)[element + ahead]);
  }

  template <class T>
  JAXSCAN_DEVICE void stage(auto slot, T value) const {
    words<sizeof(T)>(slot)[element] = reinterpret<Word<sizeof(T)>>(value);
  }

  template <class Slot>
  JAXSCAN_DEVICE char* line_address(Slot) const {
    const Buffer& buffer = buffers[Slot::kSlot];
    return buffer.data + (line_offset(tile.grid, buffer, tile.first_line() + line_in_memory()) +
                          column_offset(tile.grid, buffer, tile.first_column() + column));
  }
};

}  // namespace jaxscan::cuda
