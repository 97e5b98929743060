// Defines functions for generated code that are the same on the CPU and on CUDA.
#pragma once

#include "core/half.h"
#include "core/operator.h"

namespace jaxscan {

// These three are for scalars. cpu/leaf.h has them for packs.
template <class T>
JAXSCAN_INLINE T shift_left(T value, T bits) {
  return value << bits;
}

template <class T>
JAXSCAN_INLINE T shift_right(T value, T bits) {
  return value >> bits;
}

template <class T>
JAXSCAN_INLINE T look_up(const T* table, i32 index) {
  return table[index];
}

// As in XLA, NaN wins, and 0 is above -0.
template <class T, class V>
JAXSCAN_INLINE V maximum(V a, V b) {
  const V larger = select_leaf(b < a, a, b);
  if constexpr (kIsFloat<T>) {
#if defined(JAXSCAN_SCALAR)
    // A scalar's bits are slow to reach. `larger` is wrong only if `a` is NaN or +0, and adding a
    // term mends both. That term is NaN if `a` is, and otherwise a zero with the sign of `a`.
    const T nonpositive = T(0) < a ? T(0) : a;
    return larger + (nonpositive < -T(0) ? -T(0) : nonpositive);
#else
    using Bits = UnsignedOfSize<sizeof(T)>;
    const V tied = reinterpret<T>(reinterpret<Bits>(a) & reinterpret<Bits>(b));
    return select_leaf(a == b, tied, select_leaf(a == a, larger, a));
#endif
  }
  return larger;
}

template <class T, class V>
JAXSCAN_INLINE V minimum(V a, V b) {
  if constexpr (kIsFloat<T>) return -maximum<T>(-a, -b);
  return select_leaf(a < b, a, b);
}

}  // namespace jaxscan
