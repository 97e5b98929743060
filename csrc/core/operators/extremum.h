// These operators find running maxima and minima. Values are compared through integer ranks that
// order them as the options ask, so a combine is the same for every option.
#pragma once

#include "core/operators/cumulative.h"

namespace jaxscan {

// This maps values one-to-one to integers, their ranks. The value that should win has the greater
// rank, whether the scan is a maximum or a minimum.
template <class T>
struct Ranking {
  using Int = SignedOfSize<sizeof(T)>;
  using Bits = UnsignedOfSize<sizeof(T)>;
  static constexpr int kSignBit = 8 * sizeof(T) - 1;
  static constexpr Int kHighest = Int(~Bits(0) >> 1);
  static constexpr Int kLowest = ~kHighest;
  static constexpr Bits kNansOfOneSign = (Bits(1) << FloatFormat<T>::kMantissa) - 1;

  Options options;

  JAXSCAN_INLINE auto rank(auto value) const {
    const auto ordered = order(reinterpret<Int>(value)) ^ flip();
    return reinterpret<Int>(reinterpret<Bits>(ordered) + rotation());
  }

  // This is like `rank`, but both zeros share one rank, and so do all NaNs.
  template <class V>
  JAXSCAN_INLINE auto shared_rank(V value) const {
    if constexpr (kIsFloat<T>) {
      const V any_nan = reinterpret<T>(kHighest);
      value = select(value == value, value + V(T(0)), any_nan);  // -0 + 0 is 0.
    }
    return rank(value);
  }

  JAXSCAN_INLINE auto value(auto rank) const {
    const auto ordered = reinterpret<Int>(reinterpret<Bits>(rank) - rotation());
    return reinterpret<T>(order(ordered ^ flip()));
  }

  JAXSCAN_INLINE T worst() const {
    if constexpr (kIsFloat<T>) {
      return options.minimum ? infinity<T>() : -infinity<T>();
    } else {
      return kLowest ^ flip();
    }
  }

  // Negative floats count downwards. This is its own inverse.
  static JAXSCAN_INLINE auto order(auto bits) {
    return kIsFloat<T> ? bits ^ ((bits >> kSignBit) & kHighest) : bits;
  }

  JAXSCAN_INLINE Int flip() const {
    return (options.minimum ? Int(-1) : 0) ^ (options.is_unsigned ? kLowest : 0);
  }

  // NaNs lie at both ends of the order. Wrapping round brings them all to one.
  JAXSCAN_INLINE Bits rotation() const {
    return !kIsFloat<T> ? 0 : options.ignore_nan ? kNansOfOneSign : -kNansOfOneSign;
  }
};

// Without indices, it makes no difference which of two equal values wins, except for the sign of a
// zero. As in `lax.max`, 0 is above -0.
template <class T>
struct Maximum : Ranking<T> {
  JAXSCAN_INLINE T unit() const { return this->worst(); }
  JAXSCAN_INLINE auto state(auto value) const { return this->rank(value); }
  JAXSCAN_INLINE auto combine(auto earlier, auto later) const { return max_leaf(earlier, later); }
};

template <class T>
using Extremum = Cumulative<T, Maximum<T>>;

// The state is (rank, (value, index)), where equal values have equal ranks.
template <class T>
struct IndexedExtremum {
  using Ranks = Ranking<T>;
  using Int = typename Ranks::Int;
  using X = Input<1, T>;
  using Initial = LineInput<2, T>;
  using Out = Output<3, T>;
  using Final = LineOutput<4, T>;
  using InitialIndex = LineInput<5, Int>;
  using IndexOffset = LineInput<6, Int>;
  using Index = Output<7, Int>;
  using FinalIndex = LineOutput<8, Int>;
  using Operands =
      List<Resets, X, Initial, Out, Final, InitialIndex, IndexOffset, Index, FinalIndex>;
  using Widest = T;
  static constexpr const char* kOperandNames =
      "resets x initial out final initial_index index_offset index final_index";
  static constexpr bool kStoresBefore = false;

  Options options;

  JAXSCAN_INLINE auto load(auto& io) const {
    using Bits = typename Ranks::Bits;
    const auto index = io.position(Bits{}) + reinterpret<Bits>(io.load(IndexOffset{}));
    return state(io.load(X{}), reinterpret<Int>(index));
  }
  JAXSCAN_INLINE auto load_initial(auto& io) const {
    return state(io.load(Initial{}), io.load(InitialIndex{}));
  }
  JAXSCAN_INLINE auto identity(auto& io) const {
    return state(io.splat(Ranks{options}.worst()), io.splat(Int(-1)));
  }

  JAXSCAN_INLINE auto combine(auto earlier, auto later) const {
    return options.ties_first ? select(earlier.first < later.first, later, earlier)
                              : select(later.first < earlier.first, earlier, later);
  }

  JAXSCAN_INLINE void store(auto& io, auto state) const {
    io.store(Out{}, state.second.first);
    io.store(Index{}, state.second.second);
  }
  JAXSCAN_INLINE void store_final(auto& io, auto state) const {
    io.store(Final{}, state.second.first);
    io.store(FinalIndex{}, state.second.second);
  }

  JAXSCAN_INLINE auto state(auto value, auto index) const {
    return Pair{Ranks{options}.shared_rank(value), Pair{value, index}};
  }
};

}  // namespace jaxscan
