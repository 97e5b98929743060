// Defines the values and functions that generated statements compute with on the CPU. cuda/leaf.h
// has the same names. The source defines JAXSCAN_GENERATED, as the unsigned type of its widest
// scalar's size, before it includes this. A leaf is a pack, unless the source also defines
// JAXSCAN_SCALAR.
#pragma once

#include "core/generated.h"
#include "core/math.h"
#include "cpu/simd/pack.h"

namespace jaxscan::cpu {
namespace {

#if defined(JAXSCAN_SCALAR)

constexpr int kLanes = 1;

template <class T>
using Leaf = T;

// The functions of packs would hide these.
using jaxscan::convert, jaxscan::mul_add, jaxscan::reinterpret, jaxscan::select_leaf;

#else

constexpr int kLanes = kVectorBytes / sizeof(JAXSCAN_GENERATED);

template <class T>
using Leaf = Pack<T, kLanes>;

template <class T>
JAXSCAN_INLINE Leaf<T> shift_left(Leaf<T> value, Leaf<T> bits) {
  return value.from(value.raw << bits.raw);
}

template <class T>
JAXSCAN_INLINE Leaf<T> shift_right(Leaf<T> value, Leaf<T> bits) {
  return value.from(value.raw >> bits.raw);
}

// This has one copy, because hundreds would take seconds to compile.
template <class T>
JAXSCAN_OUTLINE __attribute__((const)) Leaf<T> look_up(const T* table, Leaf<i32> index) {
  Leaf<T> values;
  for (int i = 0; i < kLanes; ++i) values.raw[i] = table[index.raw[i]];
  return values;
}

// This is the `maximum` or `minimum` of core/generated.h in fewer instructions. Its NaN may have
// another payload.
template <class T, bool kIsMaximum>
JAXSCAN_INLINE Leaf<T> extremum(Leaf<T> a, Leaf<T> b) {
#if defined(__AVX512DQ__) && !defined(__clang__)
  if constexpr (sizeof(a) == 64) {
    // `vrange` orders the zeros but prefers a number to NaN, so it is masked by a test for that.
    constexpr int kKind = 4 + kIsMaximum, kOrdered = 7, kRounding = 4;
    const auto x = a.raw, y = b.raw, nan = Leaf<T>(__builtin_nan("")).raw;
    if constexpr (kSame<T, float>) {
      const auto numbers = __builtin_ia32_cmpps512_mask(x, y, kOrdered, -1, kRounding);
      return a.from(__builtin_ia32_rangeps512_mask(x, y, kKind, nan, numbers, kRounding));
    } else {
      const auto numbers = __builtin_ia32_cmppd512_mask(x, y, kOrdered, -1, kRounding);
      return a.from(__builtin_ia32_rangepd512_mask(x, y, kKind, nan, numbers, kRounding));
    }
  }
#endif
  // The two orders differ only at a tie or at NaN, where they give both arguments between them.
  // Joining the bits of those gives -0 for two unlike zeros, and NaN if either is one.
  using Bits = UnsignedOfSize<sizeof(T)>;
  if constexpr (kIsMaximum) return -extremum<T, false>(-a, -b);
  const auto x = a.raw, y = b.raw;
  const auto first = a.from(y < x ? y : x), second = a.from(x < y ? x : y);
  return reinterpret<T>(reinterpret<Bits>(first) | reinterpret<Bits>(second));
}

template <class T>
JAXSCAN_INLINE Leaf<T> maximum(Leaf<T> a, Leaf<T> b) {
  if constexpr (kIsFloat<T>) return extremum<T, true>(a, b);
  return select_leaf(b < a, a, b);
}

template <class T>
JAXSCAN_INLINE Leaf<T> minimum(Leaf<T> a, Leaf<T> b) {
  if constexpr (kIsFloat<T>) return extremum<T, false>(a, b);
  return select_leaf(a < b, a, b);
}

template <class T>
JAXSCAN_INLINE Leaf<T> lane_by_lane(auto function, auto... arguments) {
  Leaf<T> values;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) values.raw[i] = function(arguments.raw[i]...);
  return values;
}

#endif

template <class T>
using Register = Vector<T, kVectorBytes / sizeof(T)>;

// Calls a function of whole registers. A leaf fills only part of one if it is a scalar, or if it
// has floats where there are doubles too.
template <class T>
JAXSCAN_INLINE Leaf<T> in_registers(auto function, auto... arguments) {
#if defined(JAXSCAN_SCALAR)
  return function((arguments - Register<T>{})...)[0];
#else
  const auto fill = [](Leaf<T> value) {
    Register<T> whole = Register<T>{} + T(0.5);  // No function takes a slow path at this.
    __builtin_memcpy(&whole, &value, sizeof(value));
    return whole;
  };
  const Register<T> whole = function(fill(arguments)...);
  Leaf<T> values;
  __builtin_memcpy(&values.raw, &whole, sizeof(values));
  return values;
#endif
}

}  // namespace
}  // namespace jaxscan::cpu

// These are the vector function ABI's prefixes, for floats and for doubles.
#if defined(__AVX512F__)
#define JAXSCAN_VECTOR_float "_ZGVeN16"
#define JAXSCAN_VECTOR_double "_ZGVeN8"
#elif defined(__AVX2__)
#define JAXSCAN_VECTOR_float "_ZGVdN8"
#define JAXSCAN_VECTOR_double "_ZGVdN4"
#elif defined(__aarch64__)
#define JAXSCAN_VECTOR_float "_ZGVnN4"
#define JAXSCAN_VECTOR_double "_ZGVnN2"
#else
#define JAXSCAN_VECTOR_float "_ZGVbN4"
#define JAXSCAN_VECTOR_double "_ZGVbN2"
#endif

#if defined(JAXSCAN_SCALAR)
#define JAXSCAN_LANE_BY_LANE(T, name) __builtin_##name(arguments...)
#else
#define JAXSCAN_LANE_BY_LANE(T, name) \
  lane_by_lane<T>([](auto... scalars) { return __builtin_##name(scalars...); }, arguments...)
#endif

// Defines call_NAME, for a function of C's that the compiler turns into vector instructions.
#define JAXSCAN_INSTRUCTION(T, name) \
  JAXSCAN_INLINE Leaf<T> call_##name(auto... arguments) { return JAXSCAN_LANE_BY_LANE(T, name); }

// Defines call_NAME for a function that core/math.h has, which a small operator can inline.
#define JAXSCAN_OWN_FUNCTION(T, name, function, inlining) \
  JAXSCAN_##inlining __attribute__((const)) Leaf<T> call_##name(Leaf<T> x) { return function(x); }
#define JAXSCAN_APPROXIMATE_FUNCTION JAXSCAN_OWN_FUNCTION  // Only CUDA has a faster form.

// Defines call_NAME for any other function. `shape` has a v for each argument. The vector form is
// glibc's, good to 4 ulp. It is a weak symbol, and so null if this glibc lacks it. Scalars call it
// too, so that all the kernels of a loop compute the same bits.
#if defined(JAXSCAN_HAS_LIBMVEC)
#define JAXSCAN_FUNCTION(T, name, shape)                                             \
  extern "C" __attribute__((weak, visibility("default"))) Register<T> vector_##name( \
      JAXSCAN_REGISTERS_##shape(T)) __asm__(JAXSCAN_VECTOR_##T #shape "_" #name);    \
  JAXSCAN_OUTLINE __attribute__((const)) Leaf<T> call_##name(auto... arguments) {    \
    return vector_##name ? in_registers<T>(vector_##name, arguments...)              \
                         : JAXSCAN_LANE_BY_LANE(T, name);                            \
  }
#else
#define JAXSCAN_FUNCTION(T, name, shape) \
  JAXSCAN_OUTLINE Leaf<T> call_##name(auto... arguments) { return JAXSCAN_LANE_BY_LANE(T, name); }
#endif
#define JAXSCAN_REGISTERS_v(T) Register<T>
#define JAXSCAN_REGISTERS_vv(T) Register<T>, Register<T>

#define JAXSCAN_TABLE constexpr
