// Moves values of any size with the widest accesses that their alignment allows.
#pragma once

#include "cuda/port.h"

namespace jaxscan::cuda {

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

JAXSCAN_DEVICE void with_word_size(int bytes, auto body) {
  if (bytes == 16) return body(Constant<16>{});
  if (bytes == 8) return body(Constant<8>{});
  if (bytes == 4) return body(Constant<4>{});
  if (bytes == 2) return body(Constant<2>{});
  body(Constant<1>{});
}

// Stores a word from shared memory, or starts to copy one there.
template <bool kOutward, int kBytes>
JAXSCAN_DEVICE void move(char* shared, char* global) {
  if constexpr (kOutward) {
    store_global(global, *reinterpret_cast<const Word<kBytes>*>(shared));
  } else {
    start_copy<kBytes>(shared, global);
  }
}

// The functions below take a value to be aligned to the widest access that divides its size.
template <class T>
struct Accesses {
  static constexpr int kBytes = min_of<int>(16, int(sizeof(T)) & -int(sizeof(T)));
  static constexpr int kCount = sizeof(T) / kBytes;
  Word<kBytes> at[kCount];
};

template <class T>
JAXSCAN_DEVICE T load_shared(const char* from) {
  return reinterpret<T>(*reinterpret_cast<const Accesses<T>*>(from));
}

template <class T>
JAXSCAN_DEVICE void store_shared(char* to, const T& value) {
  *reinterpret_cast<Accesses<T>*>(to) = reinterpret<Accesses<T>>(value);
}

template <class T>
JAXSCAN_DEVICE T load_aligned(const char* from) {
  using Words = Accesses<T>;
  Words words;
  for_each_index<Words::kCount>(
      [&](int i) { words.at[i] = load_global<Word<Words::kBytes>>(from + i * Words::kBytes); });
  return reinterpret<T>(words);
}

template <class T>
JAXSCAN_DEVICE void store_aligned(char* to, const T& value) {
  using Words = Accesses<T>;
  const Words words = reinterpret<Words>(value);
  for_each_index<Words::kCount>([&](int i) { store_global(to + i * Words::kBytes, words.at[i]); });
}

}  // namespace jaxscan::cuda
