// These functions load and store an element of a generated operator's operand, a word at a time.
#pragma once

#include "cuda/state.h"
#include "cuda/thread/accesses.h"

namespace jaxscan::cuda {

template <class T, class Values = typename Loaded<T>::Type>
JAXSCAN_DEVICE Values load_words(const char* from) {
  Values values;
  for_each_index<T::kCount>([&](int i) {
    values.at[i] = load_global<typename T::Word>(from + i * sizeof(typename T::Word));
  });
  return values;
}

template <class T>
JAXSCAN_DEVICE void store_words(char* to, const auto& values) {
  for_each_index<T::kCount>([&](int i) {
    store_global(to + i * sizeof(typename T::Word), typename T::Word(values.at[i]));
  });
}

}  // namespace jaxscan::cuda
