// Defines the values that operators compute with. A leaf is a scalar in a CUDA thread and a pack on
// the CPU (cpu/simd/pack.h overloads the leaf functions). Pairs, tuples and complex numbers nest
// leaves into states.
#pragma once

#include "core/base.h"

namespace jaxscan {

template <class A, class B>
struct Pair {
  A first;
  B second;
};
template <class A, class B>
Pair(A, B) -> Pair<A, B>;

template <class V, int kSize_>
struct Tuple {
  static constexpr int kSize = kSize_;
  V at[kSize];
};

template <class V>
struct Complex {
  V re;
  V im;
};
template <class V>
Complex(V, V) -> Complex<V>;

template <class T>
struct Components {
  using Type = T;
};
template <class T>
struct Components<Complex<T>> {
  using Type = T;
};
template <class T>
using RealOf = typename Components<T>::Type;
template <class T>
inline constexpr bool kIsComplex = !kSame<T, RealOf<T>>;

template <class T>
inline constexpr bool kIsPair = false;
template <class A, class B>
inline constexpr bool kIsPair<Pair<A, B>> = true;

template <class T>
inline constexpr bool kIsTuple = false;
template <class V, int kSize>
inline constexpr bool kIsTuple<Tuple<V, kSize>> = true;

// Applies `f` to the corresponding leaves of states of one structure.
template <class F, class S, class... Rest>
JAXSCAN_INLINE auto map_leaves(F f, const S& s, const Rest&... rest) {
  if constexpr (kIsPair<S>) {
    return Pair{map_leaves(f, s.first, rest.first...), map_leaves(f, s.second, rest.second...)};
  } else if constexpr (kIsTuple<S>) {
    Tuple<decltype(f(s.at[0], rest.at[0]...)), S::kSize> result;
    for_each_index<S::kSize>([&](int i) { result.at[i] = f(s.at[i], rest.at[i]...); });
    return result;
  } else if constexpr (kIsComplex<S>) {
    return Complex{f(s.re, rest.re...), f(s.im, rest.im...)};
  } else {
    return f(s, rest...);
  }
}

template <class T>
JAXSCAN_INLINE T select_leaf(bool mask, T yes, T no) {
  return mask ? yes : no;
}

template <class T>
JAXSCAN_INLINE T max_leaf(T a, T b) {
  return a < b ? b : a;
}

template <class Mask, class S>
JAXSCAN_INLINE S select(const Mask& mask, const S& yes, const S& no) {
  return map_leaves([&](auto a, auto b) { return select_leaf(mask, a, b); }, yes, no);
}

JAXSCAN_INLINE void copy_bytes(void* to, const void* from, int bytes) {
#if defined(__CUDACC__)
  memcpy(to, from, bytes);
#else
  __builtin_memcpy(to, from, bytes);
#endif
}

template <class To, class From>
JAXSCAN_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  copy_bytes(&result, &value, sizeof(To));
  return result;
}

template <class To, class From>
JAXSCAN_INLINE To convert(From value) {
  return static_cast<To>(value);
}

// Returns a * b + c with one rounding. Every build forbids the compiler to fuse a product into a
// sum by itself, so this is the only place where that happens. A scalar loop on a processor with no
// such instruction rounds twice, as packs do there.
template <class T>
JAXSCAN_INLINE T mul_add(T a, T b, T c) {
#if defined(__CUDACC__)
  if constexpr (kIsFloat<T>) return fma(a, b, c);
#elif !defined(JAXSCAN_SCALAR) || defined(__FMA__) || defined(__aarch64__)
  if constexpr (kSame<T, float>) return __builtin_fmaf(a, b, c);
  if constexpr (kSame<T, double>) return __builtin_fma(a, b, c);
#endif
  return a * b + c;
}

// Clears the sign of a float.
template <class T, class V>
JAXSCAN_INLINE V absolute(V value) {
#if defined(JAXSCAN_SCALAR)
  // A scalar's bits would have to go to an integer register and back, which is slow.
  return kSame<T, float> ? __builtin_fabsf(value) : __builtin_fabs(value);
#else
  using Bits = UnsignedOfSize<sizeof(T)>;
  return reinterpret<T>(reinterpret<Bits>(value) & (~Bits(0) >> 1));
#endif
}

template <class T>
JAXSCAN_INLINE T square_root(T value) {
#if defined(__CUDACC__)
  return sqrt(value);
#else
  return kSame<T, float> ? __builtin_sqrtf(value) : __builtin_sqrt(value);
#endif
}

template <class V>
JAXSCAN_INLINE Complex<V> operator+(Complex<V> a, Complex<V> b) {
  return {a.re + b.re, a.im + b.im};
}
template <class V>
JAXSCAN_INLINE Complex<V> operator-(Complex<V> a, Complex<V> b) {
  return {a.re - b.re, a.im - b.im};
}

template <class V>
JAXSCAN_INLINE Complex<V> operator*(Complex<V> a, Complex<V> b) {
  return {mul_add(a.re, b.re, -(a.im * b.im)), mul_add(a.re, b.im, a.im * b.re)};
}

template <class V>
JAXSCAN_INLINE Complex<V> mul_add(Complex<V> a, Complex<V> b, Complex<V> c) {
  return {mul_add(a.re, b.re, mul_add(-a.im, b.im, c.re)),
          mul_add(a.re, b.im, mul_add(a.im, b.re, c.im))};
}

template <class T>
JAXSCAN_INLINE T infinity() {
  if constexpr (kSame<T, float>) {
    return reinterpret<float>(0x7f800000u);
  } else {
    return reinterpret<double>(0x7ff0000000000000ull);
  }
}

}  // namespace jaxscan
