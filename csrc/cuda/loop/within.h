// Defines what a generated loop needs on CUDA, where a block's threads go along the arrays of one
// problem. cpu/loop/within.h has the same names.
#pragma once

#include "core/linalg.h"
#include "core/loop/matrix_array.h"
#include "cuda/loop/nests.h"

namespace jaxscan::cuda {

template <class Line>
struct Worker : BlockWorker {
  static constexpr int kProblems = 1;
  Line& line;

  JAXSCAN_DEVICE explicit Worker(char* memory) : line(*reinterpret_cast<Line*>(memory)) {}

  JAXSCAN_DEVICE void each(auto body) { body(line, 0); }
};

// Calls `body(address, place)` for each word of some steps that this thread copies.
template <class Array>
JAXSCAN_DEVICE void for_each_word(const auto& at, i64 first, int steps, auto body) {
  constexpr u32 kWords = Array::kWords, kParts = Array::kParts, kColumns = Array::kColumns;
  auto* stored = at.template address<Array>(first);
  share_out(steps * kWords, [&](u32 index) {
    const u32 step = index / kWords, word = index % kWords, element = word / kParts;
    const int place = Array::place(element / kColumns, element % kColumns, word % kParts);
    body(stored + Array::offset(at.shape, step, word, 0), step * Array::kStepWords + place);
  });
}

// These two copy some steps of an array, or one value of a parameter, a carry or a checkpoint.
template <class Array>
JAXSCAN_DEVICE void stage(const auto& at, i64 first, int steps, typename Array::Word* words) {
  using Stored = typename Array::Stored;
  using Word = typename Array::Word;
  for_each_word<Array>(at, first, steps, [&](const Stored* element, int place) {
    const char* from = reinterpret_cast<const char*>(element);
    if constexpr (Array::kIsStaged && kStageIsShared && kSame<Stored, Word>) {
      start_copy<sizeof(Word)>(reinterpret_cast<char*>(words + place), from);
    } else {
      words[place] = load_global<Stored>(from);
    }
  });
  if constexpr (!Array::kIsStaged) sync_block();
}

template <class Array>
JAXSCAN_DEVICE void unstage(const auto& at, i64 first, int steps, typename Array::Word* words) {
  if (!Array::writes(at)) return;
  for_each_word<Array>(at, first, steps, [&](auto* element, int place) {
    store_word<Array>(at, element, words[place]);
  });
  if constexpr (!Array::kIsStaged) sync_block();
}

// This is the block that has a problem, as core/linalg.h asks.
struct Team {
  static JAXSCAN_DEVICE void sync() { sync_block(); }
  static JAXSCAN_DEVICE bool is_leader() { return thread_index() == 0; }

  template <int kColumns>
  static JAXSCAN_DEVICE void for_each_cell(Range rows, Range columns, auto body) {
    const u32 width = columns.end - columns.begin;
    share_out((rows.end - rows.begin) * width,
              [&](u32 index) { body(rows.begin + index / width, columns.begin + index % width); });
  }

  static JAXSCAN_DEVICE auto spread(auto value) { return value; }
  static JAXSCAN_DEVICE i32 indices(int first) { return first; }
  static JAXSCAN_DEVICE auto load(const auto* words) { return *words; }
  static JAXSCAN_DEVICE void store(auto* words, auto value) { *words = value; }
};

}  // namespace jaxscan::cuda
