// Converts between float and the 16-bit float formats, whose bits are in the low half of a u32.
// Narrowing rounds to nearest, ties to even.
#pragma once

#include "core/values.h"

namespace jaxscan {

struct BFloat16 {
  template <class Bits>
  static JAXSCAN_INLINE auto widen(Bits bits) {
    return reinterpret<float>(bits << 16);
  }

  template <class V>
  static JAXSCAN_INLINE auto narrow(V value) {
    const auto bits = reinterpret<u32>(value);
    // Rounding could carry a NaN's payload into its exponent, so set its quiet bit instead.
    return select(value == value, bits + 0x7fffu + ((bits >> 16) & 1u), bits | 0x400000u) >> 16;
  }
};

// This is for processors that have no instruction for the conversion. No step makes a subnormal
// float, which XLA flushes.
struct Float16 {
  static constexpr u32 kRebias = (127u - 15u) << 23;

  template <class Bits>
  static JAXSCAN_INLINE auto widen(Bits bits) {
    const Bits magnitude = bits & 0x7fffu;
    const Bits normal = (magnitude << 13) + kRebias;
    // The mantissa of a float in [0.5, 1) counts in units of 2^-24, as a subnormal half does.
    const Bits subnormal = reinterpret<u32>(reinterpret<float>(magnitude | 0x3f000000u) - 0.5f);
    const Bits finite = select(magnitude < 0x400u, subnormal, normal);
    const Bits result = select(magnitude < 0x7c00u, finite, normal + kRebias);
    return reinterpret<float>(result | ((bits & 0x8000u) << 16));
  }

  template <class V>
  static JAXSCAN_INLINE auto narrow(V value) {
    using Bits = decltype(reinterpret<u32>(value));
    const Bits bits = reinterpret<u32>(value);
    const Bits magnitude = bits & 0x7fffffffu;
    const Bits normal = (magnitude - kRebias + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    const Bits subnormal = reinterpret<u32>(reinterpret<float>(magnitude) + 0.5f) - 0x3f000000u;
    const Bits finite = select(magnitude < 0x38800000u, subnormal, normal);
    const Bits special = select(value == value, Bits(0x7c00u), Bits(0x7e00u));
    return select(magnitude < 0x47800000u, finite, special) | ((bits >> 16) & 0x8000u);
  }
};

}  // namespace jaxscan
