// Works out an operator's state in a CUDA thread, and its size. The host plans with the size, and
// cannot ask a compiled kernel. So generated.h checks that each kernel agrees.
#pragma once

#include "core/operators/segmented.h"

namespace jaxscan::cuda {

struct StateSize {
  int bytes;   // This includes the flag that Segmented adds.
  int pieces;  // Without the flag, it is published as this many words of 32 bits.
};

template <class SegmentedState>
JAXSCAN_INLINE constexpr StateSize size_of_state() {
  return {sizeof(SegmentedState), sizeof(SegmentedState::second) / sizeof(u32)};
}

// A generated operator's state has its scalars of 8 bytes first, and then those of 4.
JAXSCAN_INLINE constexpr StateSize size_of_generated_state(int wide_scalars, int narrow_scalars) {
  const int alignment = wide_scalars > 0 ? 8 : 4;
  const int bytes = ceil_div(8 * wide_scalars + 4 * narrow_scalars, alignment) * alignment;
  return {alignment + bytes, bytes / 4};
}

template <class T>
struct Loaded {
  using Type = T;
};
template <class Word, int kCount>
struct Loaded<Words<Word, kCount>> {
  using Type = Tuple<typename Words<Word, kCount>::Value, kCount>;
};
// An operator loads and stores an operand's elements as this type.
template <class Slot>
using ValueOf = typename Loaded<typename Slot::Type>::Type;

// These two convert between an element as it is stored and as an operator has it.
template <class T>
JAXSCAN_INLINE typename Loaded<T>::Type unpack(const T& element) {
  if constexpr (kIsWords<T>) {
    typename Loaded<T>::Type values;
    for_each_index<T::kCount>([&](int i) { values.at[i] = element.words[i]; });
    return values;
  } else {
    return element;
  }
}

template <class T>
JAXSCAN_INLINE T pack(const typename Loaded<T>::Type& value) {
  if constexpr (kIsWords<T>) {
    T element;
    for_each_index<T::kCount>([&](int i) { element.words[i] = typename T::Word(value.at[i]); });
    return element;
  } else {
    return value;
  }
}

// This has just enough of the `io` of core/operator.h to tell the type that `load` returns.
struct ScalarTypes {
  template <class Slot>
  JAXSCAN_INLINE ValueOf<Slot> load(Slot) const {
    return {};
  }
  JAXSCAN_INLINE auto load_next(auto slot) const { return load(slot); }
  JAXSCAN_INLINE bool has(auto) const { return true; }
  JAXSCAN_INLINE bool reset() const { return false; }
  JAXSCAN_INLINE bool is_last() const { return false; }
  JAXSCAN_INLINE bool reaches_last() const { return false; }
  JAXSCAN_INLINE auto position(auto index) const { return index; }
  JAXSCAN_INLINE auto splat(auto state) const { return state; }
};

// Kernels run every operator as Segmented, because the start of a line within a tile is a reset
// too. The state is then a pair of that flag and the payload, which is the operator's own state.
template <class Op>
using StateOf = decltype(Op{}.load(*static_cast<ScalarTypes*>(nullptr)));

}  // namespace jaxscan::cuda
