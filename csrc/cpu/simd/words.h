// These functions load and store a generated operator's operands. In memory an element's words lie
// together, and in a state each word has a pack. The functions touch only the first `count`
// elements.
#pragma once

#include "core/operator.h"
#include "cpu/simd/pack.h"

namespace jaxscan::cpu {
namespace {

template <class T, int W>
using PacksOf = Tuple<Pack<typename T::Value, W>, T::kCount>;

// Both shuffles see K packs as one sequence, in 2 K halves.
template <int W, bool kFirstHigh, bool kSecondHigh>
constexpr int alternate(int lane) {
  return lane / 2 + (lane % 2 ? W + kSecondHigh * W / 2 : kFirstHigh * W / 2);
}

// Alternates the first half of the sequence with the second.
template <class T, int W, int K>
JAXSCAN_INLINE Tuple<Pack<T, W>, K> zip(const Tuple<Pack<T, W>, K>& from) {
  Tuple<Pack<T, W>, K> to;
  for_each_index<(K + 1) / 2>([&](int i) {
    to.at[2 * i] = shuffle<alternate<W, false, K % 2>>(from.at[i], from.at[i + K / 2]);
    if (2 * i + 1 == K) return;
    to.at[2 * i + 1] = shuffle<alternate<W, true, 1 - K % 2>>(from.at[i], from.at[i + (K + 1) / 2]);
  });
  return to;
}

template <int W, bool kFirstOdd, bool kSecondOdd>
constexpr int every_other(int lane) {
  return 2 * lane + (lane < W / 2 ? kFirstOdd : kSecondOdd);
}

// Undoes `zip`: it returns the even entries, and then the odd ones.
template <class T, int W, int K>
JAXSCAN_INLINE Tuple<Pack<T, W>, K> unzip(const Tuple<Pack<T, W>, K>& from) {
  Tuple<Pack<T, W>, K> to;
  for_each_index<K / 2>([&](int i) {
    to.at[i] = shuffle<every_other<W, false, false>>(from.at[2 * i], from.at[2 * i + 1]);
    to.at[(K + 1) / 2 + i] =
        shuffle<every_other<W, true, true>>(from.at[2 * i + K % 2], from.at[2 * i + 1 + K % 2]);
  });
  if (K % 2) to.at[K / 2] = shuffle<every_other<W, false, true>>(from.at[K - 1], from.at[0]);
  return to;
}

// Transposes W elements of K words, or with kJoin undoes that. A zip doubles each index modulo
// W K - 1, so log W of them multiply it by W, and so do log K unzips.
template <bool kJoin, class T, int W, int K>
JAXSCAN_INLINE void regroup(Tuple<Pack<T, W>, K>& packs) {
  constexpr bool kByWords = K < W && (K & (K - 1)) == 0;
  constexpr int kRounds = __builtin_ctz(kByWords ? K : W);
  const auto round = [&](int) {
    if constexpr (kByWords == kJoin) {
      packs = zip(packs);
    } else {
      packs = unzip(packs);
    }
  };
  if constexpr (K <= 4) {
    repeat<kRounds>(round);
  } else {
    for (int i = 0; i < kRounds; ++i) round(i);
  }
}

template <class T, int W>
JAXSCAN_INLINE PacksOf<T, W> load_whole(const char* from) {
  PacksOf<T, W> packs;
  for_each_index<T::kCount>([&](int i) {
    Vector<typename T::Word, W> words;
    __builtin_memcpy(&words, from + i * sizeof(words), sizeof(words));
    if constexpr (sizeof(typename T::Word) == sizeof(typename T::Value)) {
      packs.at[i].raw = words;
    } else {
      // GCC makes one instruction of this loop, but takes a conversion of bytes apart.
      Vector<typename T::Value, W> values;
#pragma GCC unroll 16
      for (int lane = 0; lane < W; ++lane) values[lane] = words[lane];
      packs.at[i].raw = values;
    }
  });
  regroup<false>(packs);
  return packs;
}

template <class T, int W>
JAXSCAN_INLINE void store_whole(char* to, PacksOf<T, W> packs) {
  regroup<true>(packs);
  for_each_index<T::kCount>([&](int i) {
    const auto words = __builtin_convertvector(packs.at[i].raw, Vector<typename T::Word, W>);
    __builtin_memcpy(to + i * sizeof(words), &words, sizeof(words));
  });
}

// These two serve every slot of one type, so that they are compiled once.
template <class T, int W>
JAXSCAN_OUTLINE PacksOf<T, W> load_some(const char* from, int count) {
  char elements[W * sizeof(T)];
  if (count < W) {
    __builtin_memset(elements, 0, sizeof(elements));
    from = static_cast<char*>(__builtin_memcpy(elements, from, count * sizeof(T)));
  }
  return load_whole<T, W>(from);
}

template <class T, int W>
JAXSCAN_OUTLINE void store_some(char* to, int count, const PacksOf<T, W>& packs) {
  char elements[W * sizeof(T)];
  store_whole<T, W>(count < W ? elements : to, packs);
  if (count < W) __builtin_memcpy(to, elements, count * sizeof(T));
}

template <class Slot, int W>
JAXSCAN_INLINE auto load_pack(const char* from, int count, DType) {
  using T = typename Slot::Type;
  if constexpr (T::kCount <= 4) {
    if (count == W) [[likely]] {
      return load_whole<T, W>(from);
    }
    if (count == 1) {  // The lanes may share one element, such as the flag of a whole row.
      PacksOf<T, W> packs;
      repeat<T::kCount>([&](int i) {
        typename T::Word word;
        __builtin_memcpy(&word, from + i * sizeof(word), sizeof(word));
        packs.at[i] = typename T::Value(word);
      });
      return packs;
    }
  }
  return load_some<T, W>(from, count);
}

template <class Slot, int W>
JAXSCAN_INLINE void store_pack(char* to, int count, DType, const auto& packs) {
  using T = typename Slot::Type;
  if constexpr (T::kCount <= 4 && !is_per_line(Slot::kRole)) {
    if (count == W) [[likely]] {
      return store_whole<T, W>(to, packs);
    }
  }
  store_some<T, W>(to, count, PacksOf<T, W>(packs));  // Only a copy has its address taken.
}

}  // namespace
}  // namespace jaxscan::cpu
