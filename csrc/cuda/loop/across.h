// Defines what a generated loop needs on CUDA, where its lanes take different problems. It is
// mostly the copying of a warp's elements between an array and *rows*, which have a word for each
// lane. cpu/loop/across.h has the same names.
//
// A block is one warp, and each of its threads keeps one problem's line in its registers. The
// source defines JAXSCAN_TILE, the steps in a tile, before it includes this.
#pragma once

#include "cuda/loop/box.h"

namespace jaxscan::cuda {

inline constexpr int kWidth = JAXSCAN_THREADS;
// With one spare word in a row, the words of a column are in different banks of shared memory.
inline constexpr int kPitch = kWidth + 1;

// This holds one word for each problem of a group, on the stage or the tape.
template <class T>
using Row = T[kPitch];

// Makes the compiler load again whatever it has loaded so far. ptxas would see through an empty
// asm.
JAXSCAN_DEVICE void forget_loads() { sync_warp(~0u); }

template <class Line>
struct Worker : BlockWorker {
  static constexpr int kProblems = kWidth;
  Line line;

  JAXSCAN_DEVICE explicit Worker(char*) {}

  JAXSCAN_DEVICE void each(auto body) { body(line, thread_index()); }
};

// Shares out a rectangle of elements, of which this thread's are passed to `body(address, outer,
// inner)`. Neighbouring threads take neighbouring inner indices, and `offset(inner)` finds those.
// Along the outer index a pointer just advances, which costs far less than to work each out.
template <int kInner, int kUsualOuters, class Stored>
JAXSCAN_DEVICE void for_each_in_rectangle(Stored* first, int outers, i64 stride, auto offset,
                                          auto body) {
  constexpr int kOuters = max_of(kWidth / kInner, 1);  // The warp takes this many at once.
  const u32 thread = u32(thread_index()) % kWidth;
  const u32 first_outer = kInner < kWidth ? thread / kInner : 0;
  const u32 first_inner = kInner < kWidth ? thread % kInner : thread;
  if (first_outer >= kOuters) return;
  char* cursor = reinterpret_cast<char*>(first + first_outer * stride + offset(first_inner));
  const auto visit = [&](int outer) {
    JAXSCAN_UNROLL(8)
    for (u32 skipped = 0; skipped < kInner; skipped += kWidth) {
      const u32 inner = first_inner + skipped;
      if (kInner % kWidth != 0 && inner >= kInner) break;
      body(reinterpret_cast<Stored*>(cursor) + (offset(inner) - offset(first_inner)), outer, inner);
    }
    cursor = opaque_global(cursor + kOuters * stride * i64(sizeof(Stored)));
  };
  if (outers == kUsualOuters && kUsualOuters % kOuters == 0) {
    JAXSCAN_UNROLL((kInner > 8 * kWidth ? 1 : 16))
    for (int done = 0; done < kUsualOuters; done += kOuters) visit(first_outer + done);
  } else {
    JAXSCAN_UNROLL(1)
    for (int outer = first_outer; outer < outers; outer += kOuters) visit(outer);
  }
}

// Calls `body(address, row, lane)` for each of a tile's elements that this thread copies.
// Neighbouring threads get elements that are neighbours in memory, as far as the layout allows.
template <class Array>
JAXSCAN_DEVICE void for_each_element(const auto& at, i64 first_step, int steps, auto body) {
  constexpr int kWords = Array::kWords;
  const auto offset = [&](int step, int word, int lane) {
    return Array::offset(at.shape, step, word, lane);
  };
  auto* first = at.template address<Array>(first_step);
  const int lanes = at.lanes();
  if constexpr (Array::kLayout == LaneLayout::kShared) {
    for_each_in_rectangle<kWords, JAXSCAN_TILE>(
        first, steps, offset(1, 0, 0), [&](u32 word) { return offset(0, word, 0); },
        [&](auto* address, int step, int word) { body(address, step * kWords + word, 0); });
  } else if constexpr (Array::kLayout == LaneLayout::kStrided && Array::kWordsAdjacent) {
    // A *run* is the rows whose elements follow one another in memory, for any one lane.
    constexpr int kRun = Array::kStepsAdjacent ? JAXSCAN_TILE * kWords : kWords;
    JAXSCAN_UNROLL(1)
    for (int row = 0; row < steps * kWords; row += kRun, first += offset(1, 0, 0)) {
      for_each_in_rectangle<kRun, kWidth>(
          first, lanes, offset(0, 0, 1), [](u32 i) { return i; },
          [&](auto* address, int lane, int i) {
            if (row + i < steps * kWords) body(address, row + i, lane);
          });
    }
  } else if (thread_index() < lanes) {
    for_each_in_rectangle<kWords * kWidth, JAXSCAN_TILE>(
        first, steps, offset(1, 0, 0), [&](u32 i) { return offset(0, i / kWidth, i % kWidth); },
        [&](auto* address, int step, u32 i) {
          body(address, step * kWords + i / kWidth, i % kWidth);
        });
  }
}

// These two copy a tile's steps of an array, for the whole warp. A lane with no problem computes
// with whatever the stage holds, and nothing of that is stored.
template <class Array>
JAXSCAN_DEVICE void stage(const auto& at, i64 first, int steps, void* rows) {
  using Stored = typename Array::Stored;
  using Word = typename Array::Word;
  constexpr int kRow = Array::kLayout == LaneLayout::kShared ? 1 : kPitch;
  for_each_element<Array>(at, first, steps, [&](const Stored* element, int row, int lane) {
    const char* from = reinterpret_cast<const char*>(element);
    Word* to = static_cast<Word*>(rows) + row * kRow + lane;
    if constexpr (kStageIsShared && kSame<Stored, Word>) {
      start_copy<sizeof(Word)>(reinterpret_cast<char*>(to), from);
    } else {
      *to = load_global<Stored>(from);
    }
  });
}

template <class Array>
JAXSCAN_DEVICE void unstage(const auto& at, i64 first, int steps, const void* rows) {
  using Word = typename Array::Word;
  if (!Array::writes(at)) return;
  const int lanes = at.lanes();
  for_each_element<Array>(at, first, steps, [&](auto* element, int row, int lane) {
    const Word* words = static_cast<const Word*>(rows) + row * kPitch;
    Word value = words[lane];
    if constexpr (Array::kSumsLanes) {
      value += Word(0);  // As in XLA, a sum is never -0.
      JAXSCAN_UNROLL(kWidth)
      for (int other = 1; other < kWidth; ++other) {
        if (other < lanes) value += words[other];
      }
    }
    store_word<Array>(at, element, value);
  });
}

// These two copy the words that one thread has of a parameter, a carry or a checkpoint.
template <class Array>
JAXSCAN_DEVICE void load_words(const auto& at, i64 chunk, int lane, typename Array::Word* words) {
  const auto* stored = at.template address<Array>(chunk);
  lane = min_of(lane, at.lanes() - 1);
  JAXSCAN_UNROLL(Array::kWords)
  for (int word = 0; word < Array::kWords; ++word) {
    const auto* element = stored + Array::offset(at.shape, 0, word, lane);
    words[word] = load_global<typename Array::Stored>(reinterpret_cast<const char*>(element));
  }
}

template <class Array>
JAXSCAN_DEVICE void store_words(const auto& at, i64 chunk, int lane,
                                const typename Array::Word* words) {
  const int lanes = Array::kLayout == LaneLayout::kShared ? 1 : at.lanes();
  if (!Array::writes(at) || lane >= lanes) return;
  auto* stored = at.template address<Array>(chunk);
  JAXSCAN_UNROLL(Array::kWords)
  for (int word = 0; word < Array::kWords; ++word) {
    store_word<Array>(at, stored + Array::offset(at.shape, 0, word, lane), words[word]);
  }
}

}  // namespace jaxscan::cuda
