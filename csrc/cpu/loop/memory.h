// Moves words between a loop's arrays and the cache.
#pragma once

#include "core/loop/shape.h"
#include "cpu/leaf.h"

namespace jaxscan::cpu {
namespace {

// A kernel's memory holds vectors, and words of different types, in turn.
template <class T>
struct Unaligned {
  typedef T Word __attribute__((may_alias));
  typedef T Words __attribute__((vector_size(kLanes * sizeof(T)), aligned(4), may_alias));
};

template <class T>
JAXSCAN_INLINE auto& word(const T* address) {
  return *(typename Unaligned<T>::Word*)address;
}

// Copies neighbouring words, and widens or narrows each.
template <int kCount, class To, class From>
JAXSCAN_INLINE void copy_words(To* to, const From* from, bool adds = false) {
  constexpr int kMost = kVectorBytes / max_of(sizeof(To), sizeof(From));
  constexpr int kBlock = min_of(kMost, 1 << (31 - __builtin_clz(kCount)));
#pragma GCC unroll 4
  for (int i = 0; i + kBlock <= kCount; i += kBlock) {
    Vector<From, kBlock> given;
    __builtin_memcpy(&given, from + i, sizeof(given));
    auto words = __builtin_convertvector(given, Vector<To, kBlock>);
    if (adds) {
      Vector<To, kBlock> earlier;
      __builtin_memcpy(&earlier, to + i, sizeof(earlier));
      words += earlier;
    }
    __builtin_memcpy(to + i, &words, sizeof(words));
  }
  if constexpr (constexpr int kRest = kCount % kBlock; kRest > 0) {
    copy_words<kRest>(to + (kCount - kRest), from + (kCount - kRest), adds);
  }
}

// Asks for a group's elements at one step, which may lie beyond the array. Memory then works while
// the steps do. The processor follows a single slow stream by itself.
template <class Array>
JAXSCAN_INLINE void prefetch_step(const auto& at, i64 step) {
  constexpr bool kHasRows = Array::kLayout == LaneLayout::kAdjacent;
  constexpr bool kIsRun = Array::kLayout == LaneLayout::kShared && Array::kWordsAdjacent;
  constexpr int kPerLine = 64 / sizeof(typename Array::Stored);
  if constexpr (kHasRows || (kIsRun && (!Array::kStepsAdjacent || Array::kWords >= kPerLine))) {
    const auto* first = at.template address<Array>(step);
    for (int word = 0; word < Array::kWords; word += kHasRows ? 1 : kPerLine) {
      repeat<kHasRows ? ceil_div(JAXSCAN_WIDTH, kPerLine) : 1>([&](int line) {
        __builtin_prefetch(first + Array::offset(at.shape, 0, word, line * kPerLine), 0, 2);
      });
    }
  } else if constexpr (Array::kLayout == LaneLayout::kStrided && Array::kStepsAdjacent) {
    // Each lane is a stream, and the processor cannot follow so many. The lanes take turns, so
    // that each is fetched once for each cache line that it reads.
    constexpr int kTurns = min_of(max_of(kPerLine / Array::kWords, 1), JAXSCAN_WIDTH);
    const auto* first = at.template address<Array>(step);
    for (int lane = u32(step) % kTurns; lane < JAXSCAN_WIDTH; lane += kTurns) {
      for (int word = 0; word < Array::kWords; word += kPerLine) {
        __builtin_prefetch(first + Array::offset(at.shape, 0, word, lane), 0, 2);
      }
    }
  }
}

}  // namespace
}  // namespace jaxscan::cpu
