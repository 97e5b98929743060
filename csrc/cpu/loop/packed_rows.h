// Runs nests whose rows would leave half of a vector's lanes idle, with several rows in a vector.
//
// Memory still has each row by itself, so every load and store takes a shuffle. Only a costly body,
// such as one with `exp`, repays that. These functions are those of nests.h, except that `load` and
// `store` are also told the distance from an array's row to the next.
#pragma once

#include "cpu/loop/nests.h"

namespace jaxscan::cpu {
namespace {

// A vector has these columns of `kPacked` rows, each at the start of an equal segment of its lanes.
template <int kPacked>
struct PackedRows {
  Columns columns;
};

constexpr int rows_in_vector(int rows, int columns) {
  int packed = 1;
  while (rows % (2 * packed) == 0 && 2 * packed * columns <= kLanes) packed *= 2;
  return packed;
}

template <int kSize, int kSegment>
constexpr int into_segment(int lane) {
  return lane / kSize == kSegment ? kLanes + lane % kSize : lane;
}

template <int kSize, int kSegment>
constexpr int from_segment(int lane) {
  return kSegment * kSize + lane % kSize;
}

template <int kStride, int kRowStride, int kPacked, int kLast = kPacked - 1, class T>
JAXSCAN_INLINE Leaf<T> load(const T* row, PackedRows<kPacked> at) {
  constexpr int kSize = kLanes / kPacked;
  const Leaf<T> last = load<kStride>(row + kLast * kRowStride, at.columns);
  if constexpr (kLast == 0 || (kRowStride == 0 && kStride == 0)) {
    return last;
  } else if constexpr (kRowStride == 0) {
    return shuffle<from_segment<kSize, 0>>(last, last);
  } else {
    const Leaf<T> earlier = load<kStride, kRowStride, kPacked, kLast - 1>(row, at);
    return shuffle<into_segment<kSize, kLast>>(earlier, last);
  }
}

template <int kStride, bool kIsPadded, int kRowStride, int kPacked, int kFirst = 0, class T>
JAXSCAN_INLINE void store(T* row, PackedRows<kPacked> at, Leaf<T> value) {
  if constexpr (kFirst < kPacked) {
    store<kStride, kIsPadded>(row + kFirst * kRowStride, at.columns,
                              shuffle<from_segment<kLanes / kPacked, kFirst>>(value, value));
    store<kStride, kIsPadded, kRowStride, kPacked, kFirst + 1>(row, at, value);
  }
}

template <class T, int kPacked>
JAXSCAN_INLINE Leaf<T> tame(Leaf<T> value, PackedRows<kPacked> at) {
  const auto column = lane_numbers() & (kLanes / kPacked - 1);
  return select_leaf(column < at.columns.count, value, Leaf<T>(T(0.5)));
}

// Turns a body that takes packed rows into one that takes the number of a vector of them.
template <int kPacked>
JAXSCAN_INLINE auto on_packed_rows(auto body) {
  return [body](int matrix, int vector, Columns at, auto... rest) JAXSCAN_INLINE_LAMBDA {
    return body(matrix, vector * kPacked, PackedRows<kPacked>{at}, rest...);
  };
}

template <int kBatch, int kRows, int kColumns>
JAXSCAN_INLINE void for_each_packed(auto body) {
  constexpr int kPacked = rows_in_vector(kRows, kColumns);
  for_each<kBatch, kRows / kPacked, kColumns>(on_packed_rows<kPacked>(body));
}

template <int kBatch, int kRows, int kColumns, int kTerms, int kTotals, int kPartials, int kInner>
JAXSCAN_INLINE void fold_packed(auto identity, auto add, auto merge, auto finish) {
  constexpr int kPacked = rows_in_vector(kRows, kColumns);
  fold<kBatch, kRows / kPacked, kColumns, kTerms, kTotals, kPartials, kInner>(
      identity, on_packed_rows<kPacked>(add), merge, on_packed_rows<kPacked>(finish));
}

}  // namespace
}  // namespace jaxscan::cpu
