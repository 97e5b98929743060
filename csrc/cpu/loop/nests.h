// Runs the loop nests of one problem's step on the CPU. cuda/loop/nests.h has the same names.
//
// A nest goes over a batch of matrices, with the lanes of a vector along their columns. Its body
// finds each array's row, and `load` and `store` then take the vector's columns of that. A vector
// may be read beyond the end of a row, so there must be some spare bytes after the last array.
#pragma once

#include "core/loop/chunk.h"
#include "core/loop/partial_sums.h"
#include "cpu/loop/memory.h"

namespace jaxscan::cpu {
namespace {

constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;

// A vector has `count` columns from `first`. Its other lanes hold anything.
struct Columns {
  int first;
  int count;
};

template <int kColumns>
JAXSCAN_INLINE Columns columns_of(int vector) {
  const int first = kColumns <= kLanes ? 0 : vector * kLanes;
  return {first, kColumns % kLanes == 0 ? kLanes : min_of(kLanes, kColumns - first)};
}

JAXSCAN_INLINE Leaf<i32> lane_numbers() {
  static constexpr i32 kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Leaf<i32> numbers;
  __builtin_memcpy(&numbers.raw, kNumbers, sizeof(numbers));
  return numbers;
}

template <class T>
JAXSCAN_INLINE T first_lane(Leaf<T> value) {
  return value.raw[0];
}

template <class T>
JAXSCAN_INLINE T* words_of(Leaf<T>* vectors) {
  return reinterpret_cast<T*>(vectors);
}

template <class T>
JAXSCAN_INLINE Leaf<T> load_vector(const T* words) {
  Leaf<T> value;
  value.raw = *(const typename Unaligned<T>::Words*)words;
  return value;
}

template <class T>
JAXSCAN_INLINE void store_vector(T* words, Leaf<T> value) {
  *(typename Unaligned<T>::Words*)words = value.raw;
}

// Each lane reads or writes at its own offset from its column. In a row, those are `kStride` apart.
template <int kStride, class T>
JAXSCAN_INLINE Leaf<T> gather(const T* row, Columns at, Leaf<i32> offsets) {
  Leaf<T> value(T{});
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < at.count) value.raw[i] = word(row + (at.first + i) * kStride + offsets.raw[i]);
  }
  return value;
}

// Acts as `gather<0>` for offsets below `kSpan`. If they span only a few vectors, it uses shuffles.
template <int kSpan, class T>
JAXSCAN_INLINE Leaf<T> pick(const T* row, Columns at, Leaf<i32> offsets) {
  if constexpr (kVectorBytes < 32 || 2 * kSpan > kLanes * kLanes)
    return gather<0>(row, at, offsets);
  Leaf<T> value = permute(load_vector(row), offsets);
#pragma GCC unroll 8
  for (int first = kLanes; first < kSpan; first += kLanes) {
    value = select_leaf(offsets < first, value, permute(load_vector(row + first), offsets));
  }
  return value;
}

template <int kStride, class T>
JAXSCAN_INLINE void scatter(T* row, Columns at, Leaf<i32> offsets, Leaf<T> value) {
  for (int i = 0; i < at.count; ++i) {
    T* address = row + (at.first + i) * kStride + offsets.raw[i];
    *(typename Unaligned<T>::Word*)address = value.raw[i];
  }
}

template <int kStride, class T>
JAXSCAN_INLINE Leaf<T> load(const T* row, Columns at) {
  if constexpr (kStride == 0) return Leaf<T>(word(row));
  if constexpr (kStride == 1) return load_vector(row + at.first);
  return gather<kStride>(row, at, Leaf<i32>(0));
}

// `kIsPadded` says that nothing is kept in the rest of the row's last vector.
template <int kStride, bool kIsPadded, class T>
JAXSCAN_INLINE void store(T* row, Columns at, Leaf<T> value) {
  if constexpr (kStride == 1) {
    if (!kIsPadded && at.count < kLanes) {
      value = select_leaf(lane_numbers() < at.count, value, load_vector(row + at.first));
    }
    store_vector(row + at.first, value);
  } else {
    scatter<kStride>(row, at, Leaf<i32>(0), value);
  }
}

// Fills the unused lanes with a value at which no function of the C library takes a slow path.
template <class T>
JAXSCAN_INLINE Leaf<T> tame(Leaf<T> value, Columns at) {
  return at.count < kLanes ? select_leaf(lane_numbers() < at.count, value, Leaf<T>(T(0.5))) : value;
}

// Calls `body(matrix, row, columns)` for each vector.
template <int kBatch, int kRows, int kColumns>
JAXSCAN_INLINE void for_each(auto body) {
  for (int matrix = 0; matrix < kBatch; ++matrix) {
    for (int row = 0; row < kRows; ++row) {
      for (int vector = 0; vector * kLanes < kColumns; ++vector) {
        body(matrix, row, columns_of<kColumns>(vector));
      }
    }
  }
}

// Returns the size of the fewest equal blocks, of at most `most`, that cover `count`.
constexpr int block_size(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

constexpr int round_down_to_power_of_two(int count) {
  return 1 << (31 - __builtin_clz(max_of(count, 1)));
}

// Folds `kTerms` terms into a total for each element, with `add(matrix, row, columns, term,
// total)`, and passes that to `finish(matrix, row, columns, total)`. A matrix product is such a
// fold.
//
// Each element has `kPartials` partial totals, which `merge` joins. A term goes to the one numbered
// term % kInner % kPartials, as jaxscan/_compiler/scalar/summation.py specifies. If `kPartials` is
// 0, any order is allowed.
//
// Up to `kTotals` vectors of totals are worked on at once, in registers, so that they share their
// loads and hide each other's latency. If the partial totals do not all fit, there are several
// passes over the terms.
template <int kBatch, int kRows, int kColumns, int kTerms, int kTotals, int kPartials, int kInner,
          class Total>
JAXSCAN_INLINE void fold(Total identity, auto add, auto merge, auto finish) {
  constexpr int kVectors = ceil_div(kColumns, kLanes);
  constexpr int kMost = min_of(kTotals, (kRegisters - 4) * 2 / 3 / Total::kSize);
  constexpr int kWide = block_size(kVectors, max_of(kMost / min_of(kRows, 4), 1));
  constexpr int kTall = block_size(kRows, kMost / kWide);
  constexpr int kBlock = kWide * kTall;
  constexpr int kChains = round_down_to_power_of_two(
      min_of(min_of(kMost, 8) / kBlock, kPartials ? kPartials : kTerms / 4));
  constexpr int kPasses = max_of(kPartials / kChains, 1), kInRegisters = kChains * kBlock;

  for (int matrix = 0; matrix < kBatch; ++matrix) {
    for (int left = 0; left < kVectors; left += kWide) {
      for (int top = 0; top < kRows; top += kTall) {
        // The last block may overlap the one before it, and then stores some totals again.
        const int row = min_of(top, kRows - kTall), vector = min_of(left, kVectors - kWide);
        Total partials[kPasses * kInRegisters];
        JAXSCAN_KEEP_LOOP
        for (int pass = 0; pass < kPasses; ++pass) {
          Total totals[kInRegisters];
#pragma GCC unroll 32
          for (int i = 0; i < kInRegisters; ++i) totals[i] = identity;
          for (int outer = 0; outer < kTerms; outer += kInner) {
            JAXSCAN_KEEP_LOOP
            for (int first = pass * kChains; first < kInner; first += kPasses * kChains) {
#pragma GCC unroll 32
              for (int i = 0; i < kInRegisters; ++i) {
                const int inner = first + i / kBlock;
                if (kInner % kChains != 0 && inner >= kInner) continue;
                totals[i] = add(matrix, row + i / kWide % kTall,
                                columns_of<kColumns>(vector + i % kWide), outer + inner, totals[i]);
              }
            }
          }
#pragma GCC unroll 32
          for (int i = 0; i < kInRegisters; ++i) partials[pass * kInRegisters + i] = totals[i];
        }
        merge_halves<kPasses * kChains, kBlock>(partials, merge);
#pragma GCC unroll 32
        for (int i = 0; i < kBlock; ++i) {
          finish(matrix, row + i / kWide, columns_of<kColumns>(vector + i % kWide), partials[i]);
        }
      }
    }
  }
}

template <int kSpan>
constexpr int opposite(int lane) {
  return lane ^ kSpan;
}

// Leaves the total of the first `kCount` lanes in the first. Up to the next power of two, the
// others must hold the identity.
template <int kCount, int kSpan = kLanes / 2, class Total>
JAXSCAN_INLINE Total merge_lanes(Total total, auto merge) {
  if constexpr (kSpan == 0) {
    return total;
  } else {
    if constexpr (kSpan < kCount) {
      total =
          merge(total, map_leaves([](auto x) { return shuffle<opposite<kSpan>>(x, x); }, total));
    }
    return merge_lanes<kCount, kSpan / 2>(total, merge);
  }
}

// Acts as `fold`, but the columns are the innermost axis of the terms, so that each row has one
// total. Each lane that is used has a partial total.
template <int kBatch, int kRows, int kColumns, int kTerms, int kTotals, int kPartials, class Total>
JAXSCAN_INLINE void fold_rows(Total identity, auto add, auto merge, auto finish) {
  constexpr int kWidth = kPartials ? min_of(kPartials, kLanes) : kLanes;
  constexpr int kVectors = ceil_div(kColumns, kWidth);
  constexpr int kChains = round_down_to_power_of_two(
      kPartials ? kPartials / kWidth : min_of(kVectors, min_of(kTotals, 4)));
  for (int matrix = 0; matrix < kBatch; ++matrix) {
    for (int row = 0; row < kRows; ++row) {
      Total totals[kChains];
#pragma GCC unroll 16
      for (int i = 0; i < kChains; ++i) totals[i] = identity;
      for (int term = 0; term < kTerms; ++term) {
        for (int first = 0; first < kVectors; first += kChains) {
#pragma GCC unroll 16
          for (int i = 0; i < kChains; ++i) {
            if (kVectors % kChains != 0 && first + i >= kVectors) continue;
            const int column = (first + i) * kWidth;
            const Columns at{column,
                             kColumns % kWidth == 0 ? kWidth : min_of(kWidth, kColumns - column)};
            const Total total = add(matrix, row, at, term, totals[i]);
            totals[i] =
                at.count < kWidth ? select(lane_numbers() < at.count, total, totals[i]) : total;
          }
        }
      }
      merge_halves<kChains, 1>(totals, merge);
      finish(matrix, row, Columns{0, 1}, merge_lanes<min_of(kColumns, kWidth)>(totals[0], merge));
    }
  }
}

// Copies a matrix whose columns are contiguous to one with padded rows.
template <int kRows, int kColumns, int kColumnStride, int kPitch, class T>
JAXSCAN_OUTLINE void transpose_matrix(const T* from, T* to) {
  for (int top = 0; top < kRows; top += kLanes) {
    for (int left = 0; left < kColumns; left += kLanes) {
      Leaf<T> square[kLanes];
      repeat<kLanes>([&](int i) {
        const int column = kColumns % kLanes == 0 ? left + i : min_of(left + i, kColumns - 1);
        square[i] = load_vector(from + column * kColumnStride + top);
      });
      transpose(square);
      repeat<kLanes>([&](int i) {
        if (kRows % kLanes == 0 || top + i < kRows) {
          store_vector(to + (top + i) * kPitch + left, square[i]);
        }
      });
    }
  }
}

template <int kHalf>
constexpr int interleaved(int lane) {
  return lane % 2 * kLanes + kHalf * kLanes / 2 + lane / 2;
}

template <int kPart>
constexpr int every_other(int lane) {
  return 2 * lane + kPart;
}

template <class T>
JAXSCAN_INLINE void interleave(Leaf<T> re, Leaf<T> im, Leaf<T> (&pairs)[2]) {
  pairs[0] = shuffle<interleaved<0>>(re, im);
  pairs[1] = shuffle<interleaved<1>>(re, im);
}

template <class T>
JAXSCAN_INLINE void deinterleave(const Leaf<T> (&pairs)[2], T* re, T* im) {
  store_vector(re, shuffle<every_other<0>>(pairs[0], pairs[1]));
  store_vector(im, shuffle<every_other<1>>(pairs[0], pairs[1]));
}

}  // namespace
}  // namespace jaxscan::cpu
