// A pack is a SIMD vector of W lanes of T, built on the compiler's vector extensions.
//
// This header and those built on it are compiled once for each instruction set. Their unnamed
// namespace keeps the linker from choosing one set's copy of a function for another.
#pragma once

// GCC takes a second to read <immintrin.h>, which is too long for a generated operator.
#if defined(__AVX2__) && (defined(__clang__) || !defined(JAXSCAN_GENERATED))
#include <immintrin.h>
#define JAXSCAN_FMA128(type, a, b, c) _mm_fmadd_##type(a, b, c)
#define JAXSCAN_FMA256(type, a, b, c) _mm256_fmadd_##type(a, b, c)
#define JAXSCAN_FMA512(type, a, b, c) _mm512_fmadd_##type(a, b, c)
#elif defined(__AVX2__)
#define JAXSCAN_FMA128(type, a, b, c) __builtin_ia32_vfmadd##type(a, b, c)
#define JAXSCAN_FMA256(type, a, b, c) __builtin_ia32_vfmadd##type##256(a, b, c)
#define JAXSCAN_FMA512(type, a, b, c) __builtin_ia32_vfmadd##type##512_mask(a, b, c, -1, 4)
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/values.h"

namespace jaxscan::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int W>
struct VectorOf {
  typedef T Type __attribute__((vector_size(W * sizeof(T))));
};
template <class T, int W>
using Vector = typename VectorOf<T, W>::Type;

// Pack<bool, W> is a mask: a whole register, with all or none of each lane's bits set.
template <class T, int W>
struct Pack {
  using Element = If<kSame<T, bool>, SignedOfSize<kVectorBytes / W>, T>;
  using Raw = Vector<Element, W>;
  using Mask = Pack<bool, W>;

  Raw raw;

  Pack() = default;
  // Subtracting zero copies a scalar to every lane and, unlike adding it, keeps the sign of -0.
  JAXSCAN_INLINE Pack(T value) : raw((kSame<T, bool> ? -Element(value) : Element(value)) - Raw{}) {}

  static JAXSCAN_INLINE Pack from(auto raw) {
    Pack pack;
    pack.raw = __builtin_convertvector(raw, Raw);
    return pack;
  }

  friend JAXSCAN_INLINE Pack operator-(Pack a) { return from(-a.raw); }
  friend JAXSCAN_INLINE Pack operator+(Pack a, Pack b) { return from(a.raw + b.raw); }
  friend JAXSCAN_INLINE Pack operator-(Pack a, Pack b) { return from(a.raw - b.raw); }
  friend JAXSCAN_INLINE Pack operator*(Pack a, Pack b) { return from(a.raw * b.raw); }
  friend JAXSCAN_INLINE Pack operator/(Pack a, Pack b) { return from(a.raw / b.raw); }
  friend JAXSCAN_INLINE Pack operator%(Pack a, Pack b) { return from(a.raw % b.raw); }
  friend JAXSCAN_INLINE Pack operator&(Pack a, Pack b) { return from(a.raw & b.raw); }
  friend JAXSCAN_INLINE Pack operator|(Pack a, Pack b) { return from(a.raw | b.raw); }
  friend JAXSCAN_INLINE Pack operator^(Pack a, Pack b) { return from(a.raw ^ b.raw); }
  friend JAXSCAN_INLINE Pack operator<<(Pack a, int bits) { return from(a.raw << bits); }
  friend JAXSCAN_INLINE Pack operator>>(Pack a, int bits) { return from(a.raw >> bits); }
  friend JAXSCAN_INLINE Mask operator==(Pack a, Pack b) { return Mask::from(a.raw == b.raw); }
  friend JAXSCAN_INLINE Mask operator!=(Pack a, Pack b) { return Mask::from(a.raw != b.raw); }
  friend JAXSCAN_INLINE Mask operator>=(Pack a, Pack b) { return Mask::from(a.raw >= b.raw); }
  friend JAXSCAN_INLINE Mask operator<(Pack a, Pack b) { return Mask::from(a.raw < b.raw); }
  friend JAXSCAN_INLINE Mask operator>(Pack a, Pack b) { return Mask::from(a.raw > b.raw); }
};

template <class To, class T, int W>
JAXSCAN_INLINE Pack<To, W> reinterpret(Pack<T, W> pack) {
  return Pack<To, W>::from((Vector<To, W>)pack.raw);
}

template <class To, class T, int W>
JAXSCAN_INLINE Pack<To, W> convert(Pack<T, W> pack) {
  return Pack<To, W>::from(pack.raw);
}

template <class T, int W>
JAXSCAN_INLINE Pack<T, W> select_leaf(Pack<bool, W> mask, Pack<T, W> yes, Pack<T, W> no) {
  using Lanes = Vector<SignedOfSize<sizeof(yes.raw) / W>, W>;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // A blend reads the sign alone, so this needs no comparison.
  return Pack<T, W>::from(__builtin_convertvector(mask.raw, Lanes) < 0 ? yes.raw : no.raw);
#else
  return Pack<T, W>::from(__builtin_convertvector(mask.raw, Lanes) != 0 ? yes.raw : no.raw);
#endif
}

// Returns whether two packs of integers, or two masks, have a set bit in common.
template <class T, int W>
JAXSCAN_INLINE bool intersects(Pack<T, W> a, Pack<T, W> b) {
  using Words = Vector<i64, sizeof(a) / 8>;
  const Words x = (Words)a.raw, y = (Words)b.raw;
#if defined(__AVX512F__) && defined(__clang__)
  if constexpr (sizeof(a) == 64) return _mm512_test_epi64_mask(x, y) != 0;
#elif defined(__AVX512F__)
  if constexpr (sizeof(a) == 64) return __builtin_ia32_ptestmq512(x, y, -1) != 0;
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(a) == 32) return !__builtin_ia32_ptestz256(x, y);
#endif
  const Words common = x & y;
  i64 bits = 0;
  repeat<sizeof(a) / 8>([&](int i) { bits |= common[i]; });
  return bits != 0;
}

#if !defined(JAXSCAN_GENERATED)
template <int W>
JAXSCAN_INLINE bool any(Pack<bool, W> mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask.raw, (__m512i)mask.raw) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8((__m256i)mask.raw) != 0;
#else
  const auto halves = (Vector<u64, 2>)mask.raw;
  return (halves[0] | halves[1]) != 0;
#endif
}
#endif

template <class T, int W>
JAXSCAN_INLINE Pack<T, W> max_leaf(Pack<T, W> a, Pack<T, W> b) {
  const auto x = a.raw, y = b.raw;  // GCC recognises a maximum only of plain variables.
  return Pack<T, W>::from(x < y ? y : x);
}

template <class T, int W>
JAXSCAN_INLINE Pack<T, W> mul_add(Pack<T, W> a, Pack<T, W> b, Pack<T, W> c) {
  using P = Pack<T, W>;
  [[maybe_unused]] constexpr bool kSingle = kSame<T, float>, kDouble = kSame<T, double>;
#if defined(__AVX512F__)
  if constexpr (kSingle && W == 16) return P::from(JAXSCAN_FMA512(ps, a.raw, b.raw, c.raw));
  if constexpr (kDouble && W == 8) return P::from(JAXSCAN_FMA512(pd, a.raw, b.raw, c.raw));
#endif
#if defined(__AVX2__)
  if constexpr (kSingle && W == 4) return P::from(JAXSCAN_FMA128(ps, a.raw, b.raw, c.raw));
  if constexpr (kSingle && W == 8) return P::from(JAXSCAN_FMA256(ps, a.raw, b.raw, c.raw));
  if constexpr (kDouble && W == 4) return P::from(JAXSCAN_FMA256(pd, a.raw, b.raw, c.raw));
#elif defined(__aarch64__)
  if constexpr (kSingle && W == 2) return P::from(vfma_f32(c.raw, a.raw, b.raw));
  if constexpr (kSingle && W == 4) return P::from(vfmaq_f32(c.raw, a.raw, b.raw));
  if constexpr (kDouble && W == 2) return P::from(vfmaq_f64(c.raw, a.raw, b.raw));
#endif
  return P::from(a.raw * b.raw + c.raw);
}

template <class T, int W>
JAXSCAN_INLINE Pack<T, W> square_root(Pack<T, W> pack) {
  for (int i = 0; i < W; ++i) pack.raw[i] = jaxscan::square_root<T>(pack.raw[i]);
  return pack;
}

// Lane i of the result is lane `source[i]`, modulo W.
template <class S, int W>
JAXSCAN_INLINE S permute(const S& state, Pack<i32, W> source) {
  return map_leaves(
      [&](auto leaf) {
        using Lanes = Vector<SignedOfSize<sizeof(leaf.raw) / W>, W>;
        const Lanes lanes = __builtin_convertvector(source.raw, Lanes);
#if defined(__clang__)
        auto moved = leaf.raw;
#pragma unroll
        for (int i = 0; i < W; ++i) moved[i] = leaf.raw[lanes[i] & (W - 1)];
        return leaf.from(moved);
#else
        return leaf.from(__builtin_shuffle(leaf.raw, lanes));
#endif
      },
      state);
}

// Lane i of the result is lane `kSource(i)` of `a` followed by `b`.
template <auto kSource, int... kLanes, class T, int W>
JAXSCAN_INLINE Pack<T, W> shuffle(Pack<T, W> a, Pack<T, W> b) {
  if constexpr (sizeof...(kLanes) < W) {
    return shuffle<kSource, kLanes..., kSource(sizeof...(kLanes))>(a, b);
  } else {
#if defined(__clang__)
    return a.from(__builtin_shufflevector(a.raw, b.raw, kLanes...));
#else
    using Lanes = Vector<SignedOfSize<sizeof(a.raw) / W>, W>;
    return a.from(__builtin_shuffle(a.raw, b.raw, Lanes{kLanes...}));
#endif
  }
}

template <int W, int kSpan>
constexpr int left_corners(int lane) {
  return lane & kSpan ? W + lane - kSpan : lane;
}
template <int W, int kSpan>
constexpr int right_corners(int lane) {
  return lane & kSpan ? W + lane : lane + kSpan;
}

// Transposes W states of W lanes, by swapping the corners of ever smaller squares.
template <int W, int kSpan = W / 2, class S>
JAXSCAN_INLINE void transpose(S (&rows)[W]) {
  repeat<W / 2>([&](int pair) {
    S& top = rows[pair / kSpan * 2 * kSpan + pair % kSpan];
    S& bottom = (&top)[kSpan];
    const S left = map_leaves([](auto a, auto b) { return shuffle<left_corners<W, kSpan>>(a, b); },
                              top, bottom);
    bottom = map_leaves([](auto a, auto b) { return shuffle<right_corners<W, kSpan>>(a, b); }, top,
                        bottom);
    top = left;
  });
  if constexpr (kSpan > 1) transpose<W, kSpan / 2>(rows);
}

}  // namespace
}  // namespace jaxscan::cpu
