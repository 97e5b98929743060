// Defines what a generated loop needs on the CPU, where its lanes go along the arrays of one
// problem. cuda/loop/within.h has the same names.
#pragma once

#include "core/linalg.h"
#include "core/loop/matrix_array.h"
#include "cpu/loop/box.h"
#include "cpu/loop/nests.h"
#include "cpu/loop/packed_rows.h"

namespace jaxscan::cpu {
namespace {

template <class Array, bool kStores>
JAXSCAN_INLINE void copy_steps(const auto& at, i64 first, int steps, typename Array::Word* words) {
  if (kStores && !Array::writes(at)) return;
  constexpr int kColumns = Array::kColumns, kParts = Array::kParts;
  const bool adds = Array::adds(at);
  const auto copy = [&]<int kCount>(auto* stored, auto* held) JAXSCAN_INLINE_LAMBDA {
    if constexpr (kStores) {
      copy_words<kCount>(stored, held, adds);
    } else {
      copy_words<kCount>(held, stored);
    }
  };
  for (int step = 0; step < steps; ++step, words += Array::kStepWords) {
    auto* stored = at.template address<Array>(first + step);
    for (int row = 0; row < Array::kRows; ++row) {
      const auto address = [&](int column) JAXSCAN_INLINE_LAMBDA {
        return stored + Array::offset(at.shape, 0, (row * kColumns + column) * kParts, 0);
      };
      if constexpr (Array::kRowsAreRuns && kParts == 1) {
        copy.template operator()<kColumns>(address(0), words + Array::place(row, 0, 0));
        continue;
      }
      int column = 0;
      if constexpr (Array::kRowsAreRuns && kParts == 2) {
        for (; column + kLanes <= kColumns; column += kLanes) {
          auto *re = words + Array::place(row, column, 0), *im = re + Array::place(0, 0, 1);
          Leaf<typename Array::Word> pairs[2];
          if constexpr (kStores) interleave(load_vector(re), load_vector(im), pairs);
          copy.template operator()<2 * kLanes>(address(column), words_of(pairs));
          if constexpr (!kStores) deinterleave(pairs, re, im);
        }
      }
      for (; column < kColumns; ++column) {
        for (int part = 0; part < kParts; ++part) {
          copy.template operator()<1>(address(column) + part,
                                      words + Array::place(row, column, part));
        }
      }
    }
  }
}

// These two copy some steps of an array, or one value of a parameter, a carry or a checkpoint.
template <class Array>
JAXSCAN_OUTLINE void stage(const auto& at, i64 first, int steps, typename Array::Word* words) {
  copy_steps<Array, false>(at, first, steps, words);
}

template <class Array>
JAXSCAN_OUTLINE void unstage(const auto& at, i64 first, int steps, typename Array::Word* words) {
  copy_steps<Array, true>(at, first, steps, words);
}

// This is the one thread that has a problem, as core/linalg.h asks.
struct Team {
  static JAXSCAN_INLINE void sync() {}
  static JAXSCAN_INLINE bool is_leader() { return true; }

  template <int kColumns>
  static JAXSCAN_INLINE void for_each_cell(Range rows, Range columns, auto body) {
    for (int row = rows.begin; row < rows.end; ++row) {
      if constexpr (kColumns <= kLanes) {
        body(row, 0);
      } else {
        for (int first = columns.begin & -kLanes; first < columns.end; first += kLanes) {
          body(row, first);
        }
      }
    }
  }

  template <class T>
  static JAXSCAN_INLINE Leaf<T> spread(T value) {
    return value;
  }
  static JAXSCAN_INLINE Leaf<i32> indices(int first) { return lane_numbers() + first; }
  static JAXSCAN_INLINE auto load(const auto* words) { return load_vector(words); }
  static JAXSCAN_INLINE void store(auto* words, auto value) { store_vector(words, value); }
};

}  // namespace
}  // namespace jaxscan::cpu
