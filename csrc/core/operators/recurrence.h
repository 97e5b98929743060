// These operators run the linear recurrence h[t] = a[t] h[t-1] + b[t], and its backward pass.
#pragma once

#include "core/operator.h"

namespace jaxscan {

// The state (gain, offset) is the map h -> gain h + offset. The first gain of a segment never
// reaches an offset, which is how `a` is ignored where there is no state.
template <class T>
struct AffineMaps {
  using A = Input<1, T>;
  using B = Input<2, T>;
  using Initial = LineInput<3, T>;
  using Out = Output<4, T>;
  using Final = LineOutput<5, T>;
  using Widest = RealOf<T>;
  static constexpr bool kAccumulates = kIsFloat<T>;  // With gains near 1, it is a sum.
  static constexpr bool kChecksRange = kIsFloat<Widest>;

  Options options;

  JAXSCAN_INLINE auto load_initial(auto& io) const {
    return Pair{io.splat(T{Widest(1)}), io.load(Initial{})};
  }
  JAXSCAN_INLINE auto identity(auto& io) const { return io.splat(Pair<T, T>{}); }
  JAXSCAN_INLINE auto combine(auto earlier, auto later) const {
    return Pair{earlier.first * later.first, mul_add(later.first, earlier.second, later.second)};
  }
  JAXSCAN_INLINE auto get_affine_map(auto state) const { return state; }
  JAXSCAN_INLINE auto replace_value(auto state, auto value) const {
    return Pair{state.first, value};
  }
  JAXSCAN_INLINE void store_final(auto& io, auto state) const { io.store(Final{}, state.second); }
};

template <class T>
struct Recurrence : AffineMaps<T> {
  using Maps = AffineMaps<T>;
  using A = typename Maps::A;
  using B = typename Maps::B;
  using Out = typename Maps::Out;
  using Operands = List<Resets, A, B, typename Maps::Initial, Out, typename Maps::Final>;
  static constexpr const char* kOperandNames = "resets a b initial out final";
  static constexpr bool kStoresBefore = false;

  JAXSCAN_INLINE auto load(auto& io) const { return Pair{io.load(A{}), io.load(B{})}; }
  JAXSCAN_INLINE void store(auto& io, auto state) const { io.store(Out{}, state.second); }
};

// The backward pass runs against the recurrence's direction. With g the cotangent of its output h,
// and u[t] the cotangent that step t hands to the state before it (0 at a reset):
//
//   inclusive:  db[t] = u[t+1] + g[t]    u[t] = a[t] db[t]           da[t] = db[t] h[t-1]
//   exclusive:  db[t] = u[t+1]           u[t] = a[t] db[t] + g[t]    da[t] = db[t] h[t]
//
// The scan is over u. It starts from the cotangent of `final`, and ends on that of `initial`.
template <class T>
struct RecurrenceAdjoint : AffineMaps<T> {
  using Maps = AffineMaps<T>;
  using A = typename Maps::A;
  using G = typename Maps::B;
  using DB = typename Maps::Out;
  using H = Input<6, T, /*kReadsNext=*/true>;
  using HInitial = LineInput<7, T>;
  using DA = Output<8, T>;
  using Operands =
      List<Resets, A, G, typename Maps::Initial, DB, typename Maps::Final, H, HInitial, DA>;
  static constexpr const char* kOperandNames = "resets a b initial out final h h_initial da";
  static constexpr bool kStoresBefore = true;

  JAXSCAN_INLINE auto load(auto& io) const {
    const auto a = io.load(A{});
    const auto g = io.load(G{});
    return Pair{a, select(io.reset(), io.splat(T{}), this->options.exclusive ? g : a * g)};
  }

  JAXSCAN_INLINE void store(auto& io, auto before) const {
    const bool exclusive = this->options.exclusive;
    const auto db = exclusive ? before.second : before.second + io.load(G{});
    if (io.has(DA{})) {
      const auto zero = io.splat(T{});
      auto da = db * (exclusive ? io.load(H{}) : io.load_next(H{}));
      if (io.reaches_last()) {
        da = select(io.is_last(), io.has(HInitial{}) ? db * io.load(HInitial{}) : zero, da);
      }
      io.store(DA{}, select(io.reset(), zero, da));
    }
    io.store(DB{}, db);
  }
};

}  // namespace jaxscan
