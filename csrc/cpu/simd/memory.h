// These functions load and store the first `count` lanes of a pack, in any storage type. They touch
// no other byte, and the lanes that are not loaded are 0.
#pragma once

#include "core/half.h"
#include "core/operator.h"
#include "cpu/simd/pack.h"

namespace jaxscan::cpu {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
JAXSCAN_INLINE __m256i first_words(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

template <class T, int W>
JAXSCAN_INLINE Vector<T, W> load_lanes(const char* from, int count) {
  Vector<T, W> lanes{};
  if (count == W) {
    __builtin_memcpy(&lanes, from, sizeof(lanes));
    return lanes;
  }
#if defined(__AVX512F__)
  const u64 bytes = _bzhi_u64(~0ull, count * sizeof(T));
  if constexpr (sizeof(lanes) == 64) {
    return (Vector<T, W>)_mm512_maskz_loadu_epi8(bytes, from);
  } else if constexpr (sizeof(lanes) == 32) {
    return (Vector<T, W>)_mm256_maskz_loadu_epi8(bytes, from);
  } else {
    const __m128i loaded = _mm_maskz_loadu_epi8(bytes, from);
    __builtin_memcpy(&lanes, &loaded, sizeof(lanes));
    return lanes;
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(lanes) == 32) {
    return (Vector<T, W>)_mm256_maskload_epi32((const int*)from, first_words(count * (8 / W)));
  }
#endif
#pragma GCC unroll 8
  for (int i = 0; i < W - 1; ++i) {
    if (i == count) break;
    lanes[i] = reinterpret_cast<const T*>(from)[i];
  }
  return lanes;
}

template <class T, int W>
JAXSCAN_INLINE void store_lanes(char* to, int count, Vector<T, W> lanes) {
  if (count == W) {
    __builtin_memcpy(to, &lanes, sizeof(lanes));
    return;
  }
#if defined(__AVX512F__)
  const u64 bytes = _bzhi_u64(~0ull, count * sizeof(T));
  if constexpr (sizeof(lanes) == 64) return _mm512_mask_storeu_epi8(to, bytes, (__m512i)lanes);
  if constexpr (sizeof(lanes) == 32) return _mm256_mask_storeu_epi8(to, bytes, (__m256i)lanes);
#endif
  // AVX2 has a masked store too, but it is slower than this on AMD processors.
#pragma GCC unroll 8
  for (int i = 0; i < W - 1; ++i) {
    if (i == count) break;
    reinterpret_cast<T*>(to)[i] = lanes[i];
  }
}

// Zero-extends bytes or halves. GCC would do it in several steps, through memory for bytes.
template <class To, int W, class From>
JAXSCAN_INLINE Pack<To, W> extend(Vector<From, W> narrow) {
  using Wide = Vector<To, W>;
  [[maybe_unused]] constexpr int kGrowth = sizeof(To) / sizeof(From);
#if defined(__AVX512F__)
  if constexpr (sizeof(Wide) == 64 && sizeof(To) == 4) {
    if constexpr (kGrowth == 2)
      return Pack<To, W>::from((Wide)_mm512_cvtepu16_epi32((__m256i)narrow));
    if constexpr (kGrowth == 4)
      return Pack<To, W>::from((Wide)_mm512_cvtepu8_epi32((__m128i)narrow));
  } else if constexpr (sizeof(Wide) == 64 && kGrowth == 8) {
    return Pack<To, W>::from((Wide)_mm512_cvtepu8_epi64(_mm_cvtsi64_si128((i64)narrow)));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Wide) == 32 && sizeof(To) == 4) {
    if constexpr (kGrowth == 2)
      return Pack<To, W>::from((Wide)_mm256_cvtepu16_epi32((__m128i)narrow));
    if constexpr (kGrowth == 4) {
      return Pack<To, W>::from((Wide)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((i64)narrow)));
    }
  }
#endif
  return Pack<To, W>::from(__builtin_convertvector(narrow, Wide));
}

template <int W>
JAXSCAN_INLINE Pack<float, W> widen_float16(Vector<u16, W> bits) {
#if defined(__AVX512F__)
  if constexpr (W == 16) return Pack<float, W>::from(_mm512_cvtph_ps((__m256i)bits));
#endif
#if defined(__AVX2__)
  if constexpr (W == 8) return Pack<float, W>::from(_mm256_cvtph_ps((__m128i)bits));
#endif
  return Float16::widen(extend<u32, W, u16>(bits));
}

template <int W>
JAXSCAN_INLINE Vector<u16, W> narrow_float16(Pack<float, W> value) {
#if defined(__AVX512F__)
  if constexpr (W == 16)
    return (Vector<u16, W>)_mm512_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT);
#endif
#if defined(__AVX2__)
  if constexpr (W == 8)
    return (Vector<u16, W>)_mm256_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT);
#endif
  return convert<u16>(Float16::narrow(value)).raw;
}

// `Slot` is an Operand, and `stored` a type that it accepts.
template <class Slot, int W>
JAXSCAN_INLINE auto load_pack(const char* from, int count, DType stored) {
  using T = typename Slot::Type;
  using R = RealOf<T>;
  using P = Pack<R, W>;
  if constexpr (kIsComplex<T>) {
    const P low = P::from(load_lanes<R, W>(from, min_of(2 * count, W)));
    const P high = P::from(load_lanes<R, W>(from + W * sizeof(R), max_of(2 * count - W, 0)));
    return Complex{shuffle<[](int i) { return 2 * i; }>(low, high),
                   shuffle<[](int i) { return 2 * i + 1; }>(low, high)};
  } else if constexpr (kSame<T, bool>) {
    return extend<typename P::Element, W, u8>(load_lanes<u8, W>(from, count)) > 0;
  } else {
    if (stored != Slot::kType) [[unlikely]] {
      if constexpr (converts(Slot::kRole, Slot::kType, DType::kBF16)) {
        const auto bits = load_lanes<u16, W>(from, count);
        if (stored == DType::kF16) return widen_float16<W>(bits);
        return BFloat16::widen(extend<u32, W, u16>(bits));
      } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kBool)) {
        return extend<T, W, u8>(load_lanes<u8, W>(from, count));
      }
    }
    return P::from(load_lanes<T, W>(from, count));
  }
}

template <class Slot, int W>
JAXSCAN_INLINE void store_pack(char* to, int count, DType stored, auto value) {
  using T = typename Slot::Type;
  using R = RealOf<T>;
  if constexpr (kIsComplex<T>) {
    const auto low = shuffle<[](int i) { return i / 2 + i % 2 * W; }>(value.re, value.im);
    const auto high = shuffle<[](int i) { return (i + W) / 2 + i % 2 * W; }>(value.re, value.im);
    store_lanes<R, W>(to, min_of(2 * count, W), low.raw);
    store_lanes<R, W>(to + W * sizeof(R), max_of(2 * count - W, 0), high.raw);
  } else {
    if (stored != Slot::kType) [[unlikely]] {
      if constexpr (converts(Slot::kRole, Slot::kType, DType::kBF16)) {
        const auto bits = stored == DType::kF16 ? narrow_float16(value)
                                                : convert<u16>(BFloat16::narrow(value)).raw;
        return store_lanes<u16, W>(to, count, bits);
      } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kI32)) {
        return store_lanes<i32, W>(to, count, convert<i32>(value).raw);
      }
    }
    store_lanes<T, W>(to, count, value.raw);
  }
}

}  // namespace
}  // namespace jaxscan::cpu
