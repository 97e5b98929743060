// Defines fixed-width integers and the few traits that kernels need. NVRTC has no standard library,
// so kernel headers include nothing but each other.
#pragma once

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || __USE_FAST_MATH__
#error "kernels give wrong results under fast math, so remove that option"
#endif

// Forced inlining also keeps copies built for different instruction sets from merging at link time.
#if defined(__CUDACC__)
#define JAXSCAN_INLINE __host__ __device__ __forceinline__
#define JAXSCAN_OUTLINE __host__ __device__ __noinline__
#else
#define JAXSCAN_INLINE inline __attribute__((always_inline))
#define JAXSCAN_OUTLINE __attribute__((noinline, flatten))
#endif

namespace jaxscan {

using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class T>
inline constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using If = typename Choice<kCondition, Then, Else>::Type;

template <int kBytes>
using SignedOfSize = If<kBytes == 8, i64, i32>;
template <int kBytes>
using UnsignedOfSize = If<kBytes == 8, u64, u32>;

template <class... Ts>
struct List {
  static constexpr int kSize = sizeof...(Ts);
};

template <class T>
JAXSCAN_INLINE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXSCAN_INLINE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
JAXSCAN_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Runs a loop that is always unrolled, so that the arrays that it indexes can live in registers.
template <int kCount>
JAXSCAN_INLINE void repeat(auto body) {
  if constexpr (kCount > 0) {
    repeat<kCount - 1>(body);
    body(kCount - 1);
  }
}

// Unrolls short loops like `repeat`. Long ones would not fit in the registers anyway, so they stay
// real loops, which compile sooner.
template <int kCount>
JAXSCAN_INLINE void for_each_index(auto body) {
  if constexpr (kCount <= 12) {
    repeat<kCount>(body);
  } else {
#if defined(__CUDA_ARCH__)
#pragma unroll(kCount <= 64 ? kCount : 1)
#endif
    for (int i = 0; i < kCount; ++i) body(i);
  }
}

}  // namespace jaxscan
