// These elementary functions have no branches, and are good to 3 ulp. T is the scalar type and V a
// leaf of it.
#pragma once

#include "core/values.h"

namespace jaxscan {

template <class T>
struct FloatFormat {
  static constexpr bool kSingle = sizeof(T) == 4;
  using Bits = UnsignedOfSize<sizeof(T)>;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  static constexpr Bits kBias = kSingle ? 127 : 1023;
  // Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
  static constexpr T kRounder = T(1.5) * T(Bits(1) << kMantissa);
  // These add up to ln 2. The first is short enough for its product with any exponent to be exact.
  static constexpr T kLn2High = T(0.693145751953125);
  static constexpr T kLn2Low = T(1.42860682030941723212e-6);
};

struct ExpSeries {
  static JAXSCAN_INLINE constexpr double term(int n) {
    double factorial = 1;
    for (int i = 2; i <= n; ++i) factorial *= i;
    return 1 / factorial;
  }
};

// This is the series of 2 atanh(s) / s, in powers of s^2.
struct AtanhSeries {
  static JAXSCAN_INLINE constexpr double term(int n) { return 2.0 / (2 * n + 1); }
};

// This is the series of log(1 + x) / x.
struct LogSeries {
  static JAXSCAN_INLINE constexpr double term(int n) { return (n % 2 ? -1.0 : 1.0) / (n + 1); }
};

// For floats, minimax fits are as close with one term less: 4e-9 for exp where |x| < ln(2) / 2,
// and 1e-9 for atanh where |s| < 0.172.
struct ShortExpSeries {
  static JAXSCAN_INLINE constexpr double term(int n) {
    constexpr double kTerms[] = {1,           1,           0.49999994,   0.166665211,
                                 0.041668389, 0.008368738, 0.00138145674};
    return kTerms[n];
  }
};
struct ShortAtanhSeries {
  static JAXSCAN_INLINE constexpr double term(int n) {
    constexpr double kTerms[] = {1, 0.33333388, 0.199887604, 0.149361715};
    return 2 * kTerms[n];
  }
};

// This is a minimax fit to log(1 + x) / x, which is within 4e-8 for 1 + x from sqrt(1/2) to
// sqrt(2).
struct ShortLogSeries {
  static JAXSCAN_INLINE constexpr double term(int n) {
    constexpr double kTerms[] = {1,           -0.499999911, 0.333339512, -0.250017554,
                                 0.199620724, -0.165705085, 0.149179742, -0.143075213,
                                 0.087348409};
    return kTerms[n];
  }
};

// Returns the sum of term(kFrom + n) x^n for n below kCount. Halving it (Estrin's scheme) keeps the
// chain of dependent operations short.
template <class T, class Series, int kFrom, int kCount, class V>
JAXSCAN_INLINE V polynomial(V x) {
  if constexpr (kCount == 1) {
    constexpr T kTerm = T(Series::term(kFrom));
    return V(kTerm);
  } else {
    static_assert(kCount <= 16);
    constexpr int kLow = kCount > 8 ? 8 : kCount > 4 ? 4 : kCount > 2 ? 2 : 1;
    V power = x;
    repeat<(kLow > 1) + (kLow > 2) + (kLow > 4)>([&](int) { power = power * power; });
    return mul_add(polynomial<T, Series, kFrom + kLow, kCount - kLow>(x), power,
                   polynomial<T, Series, kFrom, kLow>(x));
  }
}

// Returns exp(x) for x <= 0 or NaN. Results too small to be normal are 0.
template <class T, class V>
JAXSCAN_INLINE V exp_nonpositive(V x) {
  using F = FloatFormat<T>;
  using Bits = typename F::Bits;
  using Series = If<F::kSingle, ShortExpSeries, ExpSeries>;
  constexpr T kBiasedRounder = F::kRounder + T(F::kBias);  // The low bits are then 2^k's exponent.
  const V rounded = mul_add(x, V(T(1.4426950408889634074)), V(T(kBiasedRounder)));
  const V k = rounded - V(T(kBiasedRounder));
  const V r = mul_add(k, V(-F::kLn2Low), mul_add(k, V(-F::kLn2High), x));
  const V two_to_k = reinterpret<T>(reinterpret<Bits>(rounded) << F::kMantissa);
  const V result = mul_add(polynomial<T, Series, 1, F::kSingle ? 6 : 13>(r), r, V(T(1))) * two_to_k;
  return select(x < V(T(F::kSingle ? -87.33 : -708.39)), V(T(0)), result);
}

// Returns exp(x) for any float. Results too small to be normal are 0.
template <class V>
JAXSCAN_INLINE V exp_single(V x) {
  using F = FloatFormat<float>;
  const V rounded = mul_add(x, V(1.44269504f), V(float(F::kRounder)));
  const V k = rounded - V(float(F::kRounder));
  const V r = mul_add(k, V(-F::kLn2Low), mul_add(k, V(-F::kLn2High), x));
  const V near_one = mul_add(polynomial<float, ShortExpSeries, 1, 6>(r), r, V(1.0f));
  // 2^k alone may overflow, so k goes straight into the exponent.
  const V result =
      reinterpret<float>(reinterpret<u32>(near_one) + (reinterpret<u32>(rounded) << F::kMantissa));
  return select(x < V(88.72284f), select(x < V(-87.33654f), V(0.0f), result),
                x + V(infinity<float>()));
}

// Returns log(x) for any float. Numbers too small to be normal count as 0.
template <class V>
JAXSCAN_INLINE V log_single(V x) {
  using F = FloatFormat<float>;
  // Write x as 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const u32 least = reinterpret<u32>(0.707106781f), one = reinterpret<u32>(1.0f);
  const auto bits = reinterpret<u32>(x) + (one - least);
  const V k = convert<float>(reinterpret<i32>((bits >> F::kMantissa) - u32(F::kBias)));
  const V f = reinterpret<float>((bits & ((1u << F::kMantissa) - 1)) + least) - V(1.0f);
  const V near_one = mul_add(polynomial<float, ShortLogSeries, 1, 8>(f), f * f, f);
  // Where x is not an ordinary number, the other term is the result, and swallows this one.
  const V below = select(x < V(0.0f), V(reinterpret<float>(0x7fc00000u)), V(-infinity<float>()));
  const V exponent = select(x < V(1.17549435e-38f), below, select(x < V(infinity<float>()), k, x));
  return mul_add(exponent, V(0.693147181f), near_one);
}

// tanh |x| = t / (t + 2), where t = exp(2 |x|) - 1 is taken with no cancellation.
template <class V>
JAXSCAN_INLINE V tanh_single(V x) {
  using F = FloatFormat<float>;
  constexpr float kBiasedRounder = F::kRounder + float(F::kBias);
  const auto sign = reinterpret<u32>(x) & 0x80000000u;
  const V size = absolute<float>(x + x);
  const V y = select(V(20.0f) < size, V(20.0f), size);  // From there on, the result is 1.
  const V rounded = mul_add(y, V(1.44269504f), V(float(kBiasedRounder)));
  const V r = mul_add(rounded - V(float(kBiasedRounder)), V(-0.693147181f), y);
  const V two_to_k = reinterpret<float>(reinterpret<u32>(rounded) << F::kMantissa);
  const V excess = mul_add(polynomial<float, ShortExpSeries, 2, 5>(r), r * r, r);
  const V t = mul_add(two_to_k, excess, two_to_k - V(1.0f));
  return reinterpret<float>(reinterpret<u32>(t / (t + V(2.0f))) | sign);
}

inline constexpr double kSmallLog = 1.0 / 16;

// Returns log(1 + x) for x from 0 to kSmallLog.
template <class T, class V>
JAXSCAN_INLINE V log1p_small(V x) {
  return mul_add(polynomial<T, LogSeries, 1, FloatFormat<T>::kSingle ? 5 : 12>(x), x * x, x);
}

// Returns log(1 + x) for finite x >= 0, or NaN.
template <class T, class V>
JAXSCAN_INLINE V log1p_nonnegative(V x) {
  using F = FloatFormat<T>;
  using Bits = typename F::Bits;
  using Series = If<F::kSingle, ShortAtanhSeries, AtanhSeries>;
  // Write 1 + x as 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const auto bits = reinterpret<Bits>(x + V(T(1)));
  const auto exponent = (bits - reinterpret<Bits>(T(0.70710678118654752))) >> F::kMantissa;
  const V k = reinterpret<T>(exponent + reinterpret<Bits>(F::kRounder)) - V(F::kRounder);
  const V reduced = reinterpret<T>(bits - (exponent << F::kMantissa)) - V(T(1));
  // Where k is 0, x itself has the bits that 1 + x lost. NaN takes the same path.
  const V f = select(x > V(T(0.4142)), reduced, x);
  const V s = f / (f + V(T(2)));
  const V square = s * s;
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
  const V series = polynomial<T, Series, 1, F::kSingle ? 3 : 10>(square);
  return mul_add(k, V(T(0.69314718055994530942)), mul_add(s, mul_add(square, series, -f), f));
}

}  // namespace jaxscan
