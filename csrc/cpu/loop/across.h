// Defines what a generated loop needs on the CPU, where its lanes take different problems. It is
// mostly the copying of a group's elements between an array and *rows*, which have a word for each
// lane. cuda/loop/across.h has the same names.
#pragma once

#include "cpu/loop/box.h"

namespace jaxscan::cpu {
namespace {

// This holds one word for each problem of a group, on the stage or the tape.
template <class T>
using Row = Leaf<T>[kVectors];

// Makes the compiler load again whatever it has loaded so far.
JAXSCAN_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// This is some steps of a group's elements in an array, and the direction to copy them in.
template <class Array, bool kStores>
struct Window {
  using Stored = typename Array::Stored;
  using Word = typename Array::Word;
  static constexpr int kWords = Array::kWords;

  const LoopShape& shape;
  Stored* first;
  int steps;
  int lanes;  // When rows are loaded, the lanes after these repeat the last of them.
  bool adds;

  JAXSCAN_INLINE Stored* address(int step, int word, int lane) const {
    return first + Array::offset(shape, step, word, lane);
  }

  template <int kCount>
  JAXSCAN_INLINE void copy(Stored* stored, Word* words) const {
    if constexpr (kStores) {
      copy_words<kCount>(stored, words, adds);
    } else {
      copy_words<kCount>(words, stored);
    }
  }

  // Copies one word for each step and scalar, of an array that the lanes share.
  JAXSCAN_INLINE void copy_shared(Word* words) const {
    constexpr int kRun = Array::kWordsAdjacent ? kWords : 1;
    // Where a step has few words, those of several steps are copied as one vector.
    constexpr int kSteps = Array::kStepsAdjacent ? ceil_div(8, kWords) : 1;
    int step = 0;
    for (; kSteps > 1 && step + kSteps <= steps; step += kSteps) {
      copy<kSteps * kWords>(address(step, 0, 0), words + step * kWords);
    }
    for (; step < steps; ++step) {
      for (int word = 0; word < kWords; word += kRun) {
        copy<kRun>(address(step, word, 0), words + step * kWords + word);
      }
    }
  }

  template <int kRow>
  JAXSCAN_INLINE void copy_rows(Word* rows) const {
    if (Array::kLayout == LaneLayout::kAdjacent && lanes == kRow) {
      for (int step = 0; step < steps; ++step) {
        for (int word = 0; word < kWords; ++word) {
          copy<kRow>(address(step, word, 0), rows + (step * kWords + word) * kRow);
        }
      }
      return;
    }
    // A *run* is the rows whose elements follow one another in memory, for any one lane.
    const int run = Array::kStepsAdjacent ? steps * kWords : kWords;
    for (int row = 0; row < steps * kWords; row += run) {
      int done = 0;
      if constexpr (Array::kStepsAdjacent || (Array::kWordsAdjacent && kWords >= kLanes)) {
        for (; done + kLanes <= run; done += kLanes) {
          for (int lane = 0; lane < kRow && lane < lanes; lane += kLanes) {
            copy_square<kRow>(address(row / kWords, 0, 0) + done, rows + (row + done) * kRow, lane);
          }
        }
      }
      for (; done < run; ++done) copy_row<kRow>(row + done, rows + (row + done) * kRow);
    }
  }

 private:
  template <int kRow>
  JAXSCAN_INLINE void copy_row(int row, Word* words) const {
    Stored* stored = address(row / kWords, row % kWords, 0);
    const i64 stride = Array::offset(shape, 0, 0, 1);
#pragma GCC unroll 4
    for (int lane = 0; lane < lanes; ++lane) copy<1>(stored + lane * stride, words + lane);
    for (int lane = lanes; !kStores && lane < kRow; ++lane) copy_words<1>(words + lane, words);
  }

  // Copies as many rows as a vector has lanes, for the lanes from `first_lane`, by a transposition.
  template <int kRow>
  JAXSCAN_INLINE void copy_square(Stored* stored, Word* rows, int first_lane) const {
#if !defined(JAXSCAN_SCALAR)
    Leaf<Word> square[kLanes];
    const i64 stride = Array::offset(shape, 0, 0, 1);
    const auto copy_lanes = [&] {
      repeat<kLanes>([&](int i) {
        const int lane = min_of(first_lane + i, lanes - 1);
        if (kStores && lane < first_lane + i) return;
        copy<kLanes>(stored + lane * stride, reinterpret_cast<Word*>(square + i));
      });
    };
    const auto row = [&](int i) {
      return reinterpret_cast<Leaf<Word>*>(rows + i * kRow + first_lane);
    };
    if constexpr (kStores) {
      repeat<kLanes>([&](int i) { square[i] = *row(i); });
      transpose(square);
      copy_lanes();
    } else {
      copy_lanes();
      transpose(square);
      repeat<kLanes>([&](int i) { *row(i) = square[i]; });
    }
#endif
  }
};

#if !defined(JAXSCAN_SCALAR)
// Leaves the sum of the lanes of `packs[i]` in lane i of the first.
template <int kSpan = kLanes / 2, class P>
JAXSCAN_INLINE void sum_each(P (&packs)[kLanes]) {
  repeat<kSpan>([&](int i) {
    packs[i] = shuffle<left_corners<kLanes, kSpan>>(packs[i], packs[i + kSpan]) +
               shuffle<right_corners<kLanes, kSpan>>(packs[i], packs[i + kSpan]);
  });
  if constexpr (kSpan > 1) sum_each<kSpan / 2>(packs);
}
#endif

// Turns each row of a result that the lanes share into one word, at the start of the rows.
// As in XLA, a sum has a term of 0, and so is never -0.
template <class Array, int kRow>
JAXSCAN_INLINE void join_lanes(typename Array::Word* words, int rows, int lanes) {
  using Word = typename Array::Word;
  int row = 0;
#if !defined(JAXSCAN_SCALAR)
  for (; Array::kSumsLanes && lanes == kRow && row + kLanes <= rows; row += kLanes) {
    Leaf<Word> sums[kLanes];
    repeat<kLanes>([&](int i) {
      const auto* vectors = reinterpret_cast<const Leaf<Word>*>(words + (row + i) * kRow);
      sums[i] = vectors[0];
      repeat<kRow / kLanes - 1>([&](int vector) { sums[i] = sums[i] + vectors[vector + 1]; });
    });
    sum_each(sums);
    sums[0] = sums[0] + Leaf<Word>{};
    __builtin_memcpy(words + row, sums, sizeof(sums[0]));
  }
#endif
  for (; (kRow > 1 || Array::kSumsLanes) && row < rows; ++row) {
    Word total = word(words + row * kRow);
    if constexpr (Array::kSumsLanes) total += Word(0);
    for (int lane = 1; Array::kSumsLanes && lane < lanes; ++lane) {
      total += word(words + row * kRow + lane);
    }
    word(words + row) = total;
  }
}

// Each of these two takes the rows for the lanes from `lane` on, and the steps from `first` on.
template <class Array, int kRow>
JAXSCAN_INLINE void load_rows(const auto& at, i64 first, int steps, int lane, void* rows) {
  auto* stored = at.template address<Array>(first) + Array::offset(at.shape, 0, 0, lane);
  const Window<Array, false> window{at.shape, stored, steps, min_of(kRow, at.lanes() - lane)};
  if constexpr (Array::kLayout == LaneLayout::kShared) {
    window.copy_shared(static_cast<typename Array::Word*>(rows));
  } else {
    window.template copy_rows<kRow>(static_cast<typename Array::Word*>(rows));
  }
}

template <class Array, int kRow>
JAXSCAN_INLINE void store_rows(const auto& at, i64 first, int steps, int lane, void* rows) {
  if (!Array::writes(at) || (Array::kLayout == LaneLayout::kShared && lane > 0)) return;
  auto* stored = at.template address<Array>(first) + Array::offset(at.shape, 0, 0, lane);
  auto* words = static_cast<typename Array::Word*>(rows);
  const int lanes = min_of(kRow, at.lanes() - lane);
  const Window<Array, true> window{at.shape, stored, steps, lanes, Array::adds(at)};
  if constexpr (Array::kLayout == LaneLayout::kShared) {
    join_lanes<Array, kRow>(words, steps * Array::kWords, lanes);
    window.copy_shared(words);
  } else {
    window.template copy_rows<kRow>(words);
  }
}

// These two copy a tile's steps of an array, for a whole group.
template <class Array>
JAXSCAN_OUTLINE void stage(const auto& at, i64 first, int steps, void* rows) {
  load_rows<Array, JAXSCAN_WIDTH>(at, first, steps, 0, rows);
}

template <class Array>
JAXSCAN_OUTLINE void unstage(const auto& at, i64 first, int steps, void* rows) {
  store_rows<Array, JAXSCAN_WIDTH>(at, first, steps, 0, rows);
}

// These two copy the words that one vector has of a parameter, a carry or a checkpoint.
template <class Array>
JAXSCAN_OUTLINE void load_words(const auto& at, i64 chunk, int vector, void* words) {
  load_rows<Array, kLanes>(at, chunk, 1, vector * kLanes, words);
}

template <class Array>
JAXSCAN_OUTLINE void store_words(const auto& at, i64 chunk, int vector, void* words) {
  store_rows<Array, kLanes>(at, chunk, 1, vector * kLanes, words);
}

}  // namespace
}  // namespace jaxscan::cpu
