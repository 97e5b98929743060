// These operators scan one array. Integers are unsigned in sums and products, so that they wrap.
#pragma once

#include "core/math.h"
#include "core/operator.h"

namespace jaxscan {

// This makes a scan of one array from a `Monoid`, which has these members: `unit()` is the identity
// as a value, `state(value)` and `value(state)` convert, and `combine(earlier, later)` joins two
// states. A monoid whose state is its value can inherit the conversions from StateIsValue.
template <class T, class Monoid>
struct Cumulative {
  using X = Input<1, T>;
  using Initial = LineInput<2, T>;
  using Out = Output<3, T>;
  using Final = LineOutput<4, T>;
  using Operands = List<Resets, X, Initial, Out, Final>;
  using Widest = RealOf<T>;
  static constexpr const char* kOperandNames = "resets x initial out final";
  static constexpr bool kStoresBefore = false;
  static constexpr bool kCostly = kIsCostly<Monoid>;
  static constexpr bool kAccumulates = kIsFloat<Widest> && requires { requires Monoid::kAdds; };
  static constexpr bool kChecksRange =
      kIsFloat<Widest> && requires { requires Monoid::kMultiplies; };

  Options options;

  JAXSCAN_INLINE Monoid monoid() const { return {options}; }

  JAXSCAN_INLINE auto load(auto& io) const { return monoid().state(io.load(X{})); }
  JAXSCAN_INLINE auto load_initial(auto& io) const { return monoid().state(io.load(Initial{})); }
  JAXSCAN_INLINE auto identity(auto& io) const { return monoid().state(io.splat(monoid().unit())); }
  JAXSCAN_INLINE auto combine(auto earlier, auto later) const {
    return monoid().combine(earlier, later);
  }
  JAXSCAN_INLINE auto get_affine_map(auto product) const { return Pair{product, product}; }
  JAXSCAN_INLINE void store(auto& io, auto state) const { io.store(Out{}, monoid().value(state)); }
  JAXSCAN_INLINE void store_final(auto& io, auto state) const {
    io.store(Final{}, monoid().value(state));
  }
};

struct StateIsValue {
  Options options;

  static JAXSCAN_INLINE auto state(auto value) { return value; }
  static JAXSCAN_INLINE auto value(auto state) { return state; }
};

template <class T>
struct Addition : StateIsValue {
  static constexpr bool kAdds = true;

  static JAXSCAN_INLINE T unit() { return T{}; }
  static JAXSCAN_INLINE auto combine(auto earlier, auto later) { return earlier + later; }
};

template <class T>
struct Multiplication : StateIsValue {
  static constexpr bool kMultiplies = true;

  static JAXSCAN_INLINE T unit() { return T{RealOf<T>(1)}; }
  static JAXSCAN_INLINE auto combine(auto earlier, auto later) { return earlier * later; }
};

// `exp` takes no positive value, and `log1p` no negative one.
template <class T>
struct PreciseFunctions {
#if defined(__CUDA_ARCH__)
  // CUDA's functions are as accurate, and use the GPU's instruction for an exponential.
  static JAXSCAN_INLINE T exp(T x) { return ::exp(x); }
  static JAXSCAN_INLINE T log1p(T x) { return ::log1p(x); }
#else
  template <class V>
  static JAXSCAN_INLINE V exp(V x) {
    return exp_nonpositive<T>(x);
  }
  template <class V>
  static JAXSCAN_INLINE V log1p(V x) {
    return log1p_nonnegative<T>(x);
  }
#endif
};

// The state (peak, rest) stands for peak + log(1 + rest). A combine then costs one exp and no log,
// and terms far below the peak are not rounded away.
template <class T, class Functions = PreciseFunctions<T>>
struct LogAddition {
  static constexpr bool kCostly = true;

  Options options;

  static JAXSCAN_INLINE T unit() { return -infinity<T>(); }

  template <class V>
  static JAXSCAN_INLINE Pair<V, V> state(V value) {
    return {value, V(T(0))};
  }

  template <class V>
  static JAXSCAN_INLINE V value(Pair<V, V> state) {
    return state.first + Functions::log1p(state.second);
  }

  template <class V>
  static JAXSCAN_INLINE Pair<V, V> combine(Pair<V, V> earlier, Pair<V, V> later) {
    const auto rises = earlier.first < later.first;
    const auto [peak, rest] = select(rises, later, earlier);
    const auto [low, low_rest] = select(rises, earlier, later);
    return {peak, mul_add(weight(low, peak), low_rest + V(T(1)), rest)};
  }

  // Returns exp(low - peak). Equal infinities would subtract to NaN.
  template <class V>
  static JAXSCAN_INLINE V weight(V low, V peak) {
    return Functions::exp(select(low == peak, V(T(0)), low - peak));
  }
};

template <class T>
using Sum = Cumulative<T, Addition<T>>;
template <class T>
using Product = Cumulative<T, Multiplication<T>>;
template <class T>
using Logsumexp = Cumulative<T, LogAddition<T>>;

}  // namespace jaxscan
