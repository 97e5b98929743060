// Detects the lines on which regrouping a recurrence may have lost the result of a sequential loop.
//
// A scan multiplies gains together before it applies them to a state, and that product can leave
// the floating-point range although no state does. In float32:
//
// - If it overflows, or meets an infinite state after it underflows, a state is infinite or NaN.
// - If it underflows, it drops at most 2^-126 times an earlier state. So either that state is
//   large, or the dropped term is under 2^-86. Such a term matters only if gains above 1 amplify
//   it while the state is under 2^-62. Beside a larger state it is a rounding error.
//
// So kernels flag a line if a state `is_large`, or if it `has_decayed` and the next step
// `is_growing`. They scan a flagged line again in order.
// There the product of gains is never used. An operator takes part by defining kChecksRange, and
// `get_affine_map(state)`, which returns the pair (gain, value).
#pragma once

#include "core/operator.h"

namespace jaxscan {

template <class V>
struct LeafScalar {
  using Type = typename V::Element;
};
template <class T>
  requires kIsFloat<T>
struct LeafScalar<T> {
  using Type = T;
};

// V is a real leaf. The safe range, from kTiny up to kLarge, has at most half of all exponents.
template <class V>
struct SafeRange {
  using T = typename LeafScalar<V>::Type;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr T kLarge = T(kSingle ? 0x1p40 : 0x1p340);
  static constexpr T kTiny = T(kSingle ? 0x1p-62 : 0x1p-629);
  // A state has not decayed if the product of all gains so far is at least this.
  static constexpr T kDecayed = T(kSingle ? 0x1p-30 : 0x1p-250);
  // A gain of modulus 1 may round to this much.
  static constexpr T kUnitGain = T(1 + 0x1p-20);
};

// Returns |value|, or for a complex value up to sqrt(2) times that. NaN gives NaN.
template <class V>
JAXSCAN_INLINE auto bound_magnitude(V value) {
  if constexpr (kIsComplex<V>) {
    return bound_magnitude(value.re) + bound_magnitude(value.im);
#if defined(__CUDACC__)
  } else if constexpr (kIsFloat<V>) {
    return fabs(value);  // It folds into the instruction that uses it.
#endif
  } else {
    return absolute<typename LeafScalar<V>::Type>(value);
  }
}

// Returns the modulus of the gain of `term`, which is one step's state, or its square if complex.
JAXSCAN_INLINE auto measure_gain(const auto& op, const auto& term) {
  auto gain = op.get_affine_map(term).first;
  if constexpr (kIsComplex<decltype(gain)>) {
    return mul_add(gain.re, gain.re, gain.im * gain.im);
  } else {
    return bound_magnitude(gain);
  }
}

JAXSCAN_INLINE auto is_growing(const auto& op, const auto& term) {
  using V = decltype(measure_gain(op, term));
  return measure_gain(op, term) > V(SafeRange<V>::kUnitGain);
}

// It is also true for infinity and NaN.
JAXSCAN_INLINE auto is_large(const auto& op, const auto& state) {
  auto magnitude = bound_magnitude(op.get_affine_map(state).second);
  using V = decltype(magnitude);
  return (magnitude < V(SafeRange<V>::kLarge)) ^ true;
}

JAXSCAN_INLINE auto is_tiny(const auto& op, const auto& state) {
  auto magnitude = bound_magnitude(op.get_affine_map(state).second);
  using V = decltype(magnitude);
  return magnitude < V(SafeRange<V>::kTiny);
}

JAXSCAN_INLINE auto has_small_gain(const auto& op, const auto& state) {
  auto magnitude = bound_magnitude(op.get_affine_map(state).first);
  using V = decltype(magnitude);
  return (magnitude >= V(SafeRange<V>::kDecayed)) ^ true;
}

// The second test spares a state that has been 0 from the start, as over padding.
JAXSCAN_INLINE auto has_decayed(const auto& op, const auto& state) {
  return is_tiny(op, state) & has_small_gain(op, state);
}

// Returns the rounding error of the state `after` the step `term`, given the `error` of the state
// `before` it. The result is 0 at a reset, and where a state is not finite.
template <class State, class V>
JAXSCAN_INLINE V propagate_error(const auto& op, V error, State before, State term, State after) {
  const auto get_value = [&](const State& state) { return op.get_affine_map(state).second; };
  const auto apply_gain = [&](V value, V addend) {
    return get_value(op.combine(op.replace_value(before, value), op.replace_value(term, addend)));
  };
  const V zero{}, residual = apply_gain(get_value(before), zero - get_value(after));
  error = apply_gain(error, residual + get_value(term));
  const auto magnitude = bound_magnitude(error);
  return select(magnitude - magnitude == RealOf<V>{}, error, zero);
}

// Scans the `length` steps of a line in order. `advance()` moves `io` to the next step.
//
// A long sum is far less accurate in a loop than in blocks. So for a recurrence, which defines
// `replace_value(state, value)`, each result is corrected by the rounding error so far. The state
// is corrected only at intervals, which keeps that work out of its chain of dependencies.
template <class Op>
JAXSCAN_INLINE void scan_in_order(const Op& op, auto& io, bool stores_before, i64 length,
                                  auto advance) {
  constexpr int kCorrectionInterval = 64;
  const bool has_initial = io.has(typename Op::Initial{});
  auto state = has_initial ? op.load_initial(io) : op.identity(io);
  auto result = state;
  [[maybe_unused]] decltype(op.get_affine_map(state).second) error{};
  for (i64 step = 0;; advance()) {
    const auto before = state, previous_result = result, term = op.load(io);
    const bool has_state = step > 0 || has_initial;
    result = state = has_state ? op.combine(before, term) : term;
    if constexpr (requires { op.replace_value(state, error); }) {
      if (has_state) error = propagate_error(op, error, before, term, state);
      const auto rounded = op.get_affine_map(state).second, corrected = rounded + error;
      result = op.replace_value(state, corrected);
      if (step % kCorrectionInterval == kCorrectionInterval - 1) {
        error = error - (corrected - rounded);
        state = result;
      }
    }
    op.store(io, stores_before ? previous_result : result);
    if (++step == length) return op.store_final(io, result);
  }
}

}  // namespace jaxscan
