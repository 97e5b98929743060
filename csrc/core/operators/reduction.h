// Reductions are scans that keep only their final state. These operators commute, and `identity` is
// a true one, so kernels may take their steps in any order.
#pragma once

#include "core/operators/extremum.h"

namespace jaxscan {

template <class V>
JAXSCAN_INLINE auto is_number(V value) {
  if constexpr (kIsComplex<V>) {
    return (value.re == value.re) & (value.im == value.im);
  } else {
    return value == value;
  }
}

// The lowest signed integer is its own magnitude, which is right when it is read as unsigned.
template <class T, class V>
JAXSCAN_INLINE V magnitude(V value) {
  using Bits = UnsignedOfSize<sizeof(T)>;
  if constexpr (kIsFloat<T>) {
    return absolute<T>(value);
  } else if constexpr (kSame<T, SignedOfSize<sizeof(T)>>) {
    return select(value < V(T(0)), reinterpret<T>(-reinterpret<Bits>(value)), value);
  } else {
    return value;  // It is unsigned. Magnitudes of complex numbers are taken before the kernel.
  }
}

template <class T>
struct ReductionOperands {
  using X = Input<1, T>;
  using Initial = LineInput<2, T>;
  using Final = LineOutput<3, T>;
  using Operands = List<Resets, X, Initial, Final>;
  using Widest = RealOf<T>;
  static constexpr const char* kOperandNames = "resets x initial final";
  static constexpr bool kStoresBefore = false;
  static constexpr bool kCommutes = true;

  Options options;

  JAXSCAN_INLINE auto term(auto& io) const {
    const auto x = io.load(X{});
    return options.magnitude ? magnitude<T>(x) : x;
  }
  JAXSCAN_INLINE void store(auto&, auto) const {}
};

// `Monoid` is as in Cumulative, but may give its identity as a state, in `neutral`.
template <class T, class Monoid, bool kSkipsNan = kIsFloat<RealOf<T>>>
struct Reduction : ReductionOperands<T> {
  using Base = ReductionOperands<T>;
  static constexpr bool kAccumulates = kIsFloat<RealOf<T>> && requires { requires Monoid::kAdds; };

  JAXSCAN_INLINE Monoid monoid() const { return {this->options}; }

  JAXSCAN_INLINE auto load(auto& io) const {
    const auto x = this->term(io);
    const auto state = monoid().state(x);
    if (!kSkipsNan || !this->options.ignore_nan) return state;
    return select(is_number(x), state, identity(io));
  }
  JAXSCAN_INLINE auto load_initial(auto& io) const {
    return monoid().state(io.load(typename Base::Initial{}));
  }
  JAXSCAN_INLINE auto identity(auto& io) const {
    if constexpr (requires { Monoid::neutral(); }) {
      return io.splat(Monoid::neutral());
    } else {
      return monoid().state(io.splat(monoid().unit()));
    }
  }
  JAXSCAN_INLINE auto combine(auto earlier, auto later) const {
    return monoid().combine(earlier, later);
  }
  JAXSCAN_INLINE void store_final(auto& io, auto state) const {
    io.store(typename Base::Final{}, monoid().value(state));
  }
};

struct LeafwiseAddition {
  static constexpr bool kAdds = true;

  Options options;

  static JAXSCAN_INLINE auto combine(auto earlier, auto later) {
    return map_leaves([](auto a, auto b) { return a + b; }, earlier, later);
  }
};

// The state is (sum, count). Only a mean that skips NaNs needs the count.
template <class T>
struct Averaging : LeafwiseAddition {
  static JAXSCAN_INLINE Pair<T, RealOf<T>> neutral() { return {}; }

  template <class V>
  static JAXSCAN_INLINE Pair<V, RealOf<V>> state(V value) {
    return {value, RealOf<V>(RealOf<T>(1))};
  }
  static JAXSCAN_INLINE auto value(auto state) {
    return map_leaves([&](auto sum) { return sum / state.second; }, state.first);
  }
};

// The state is three sums of squares, of the middling, the small and the large terms. The last two
// are scaled, so no square overflows or underflows (Blue's method).
template <class T>
struct ScaledSumOfSquares : LeafwiseAddition {
  static constexpr T kLarge = T(sizeof(T) == 4 ? 0x1p40 : 0x1p330), kSmall = 1 / kLarge;
  static constexpr T kUp = T(sizeof(T) == 4 ? 0x1p84 : 0x1p680), kDown = 1 / kUp;

  static JAXSCAN_INLINE T unit() { return 0; }

  template <class V>
  static JAXSCAN_INLINE Pair<V, Pair<V, V>> state(V value) {
    const V size = magnitude<T>(value), zero(T(0));
    const auto small = size < V(T(kSmall));
    const auto large = size > V(T(kLarge));
    const V scaled = size * select(small, V(T(kUp)), select(large, V(T(kDown)), V(T(1))));
    const V square = scaled * scaled;
    return {select(small | large, zero, square),
            {select(small, square, zero), select(large, square, zero)}};
  }

  template <class V>
  static JAXSCAN_INLINE V value(Pair<V, Pair<V, V>> state) {
    const V middle = state.first, small = state.second.first, large = state.second.second;
    const V zero(T(0)), down = V(T(kDown));
    const auto no_large = large == zero;
    const auto only_small = no_large & (middle == zero);
    const V sum = select(no_large, middle + small * down * down, large + middle * down * down);
    return square_root(select(only_small, small, sum)) *
           select(only_small, down, select(no_large, V(T(1)), V(T(kUp))));
  }
};

template <class T>
struct ReducedMaximum : Maximum<T> {
  static JAXSCAN_INLINE auto neutral() { return Ranking<T>::kLowest; }
};

// The state is (rank, (value, key)). The key is the index, complemented if the first of equals
// wins, so that the greater key wins a tie in either order.
template <class T>
struct IndexedReduceExtremum : ReductionOperands<T> {
  using Base = ReductionOperands<T>;
  using Ranks = Ranking<T>;
  using Int = typename Ranks::Int;
  using FinalIndex = LineOutput<4, Int>;
  using Operands =
      List<Resets, typename Base::X, typename Base::Initial, typename Base::Final, FinalIndex>;
  static constexpr const char* kOperandNames = "resets x initial final final_index";

  JAXSCAN_INLINE auto load(auto& io) const {
    return state(this->term(io), reinterpret<Int>(io.position(typename Ranks::Bits{})));
  }
  JAXSCAN_INLINE auto load_initial(auto& io) const {
    return state(io.load(typename Base::Initial{}), io.splat(Int(-1)));
  }
  JAXSCAN_INLINE auto identity(auto& io) const {
    return io.splat(Pair{Int(Ranks::kLowest), Pair{T{}, Int(Ranks::kLowest)}});
  }
  JAXSCAN_INLINE auto combine(auto a, auto b) const {
    return select(
        (a.first < b.first) | ((a.first == b.first) & (a.second.second < b.second.second)), b, a);
  }
  JAXSCAN_INLINE void store_final(auto& io, auto state) const {
    io.store(typename Base::Final{}, state.second.first);
    io.store(FinalIndex{}, key(state.second.second));
  }

  // Returns a value that compares as the rank does, unless it is NaN, in one instruction. This is
  // its own inverse.
  JAXSCAN_INLINE auto sort_key(auto value) const {
    const Int flip = Ranks{this->options}.flip() & (kIsFloat<T> ? Ranks::kLowest : Int(-1));
    return reinterpret<T>(reinterpret<Int>(value) ^ flip);
  }
  static JAXSCAN_INLINE T least_sort_key() { return Ranks{}.worst(); }
  // This is its own inverse.
  JAXSCAN_INLINE auto key(auto index) const { return index ^ -Int(this->options.ties_first); }
  JAXSCAN_INLINE auto state(auto value, auto index) const {
    return Pair{Ranks{this->options}.shared_rank(value), Pair{value, key(index)}};
  }
};

template <class T>
using ReduceSum = Reduction<T, Addition<T>>;
template <class T>
using ReduceProduct = Reduction<T, Multiplication<T>>;
template <class T>
using ReduceMean = Reduction<T, Averaging<T>>;
template <class T>
using ReduceNorm = Reduction<T, ScaledSumOfSquares<T>>;
template <class T>
using ReduceLogsumexp = Reduction<T, LogAddition<T>>;
// Ranks place NaNs, so that a line with nothing else gives NaN.
template <class T>
using ReduceExtremum = Reduction<T, ReducedMaximum<T>, false>;

}  // namespace jaxscan
