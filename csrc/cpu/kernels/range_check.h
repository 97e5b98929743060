// Applies core/range_check.h to vectors of states.
#pragma once

#include "core/range_check.h"
#include "cpu/kernels/cursor.h"

namespace jaxscan::cpu {
namespace {

// Returns integers whose highest exponent bit is set where `state` is outside the safe range. One
// subtraction tests for a range of half of all exponents, and the safe range is the intersection of
// two such. The results for several states can be joined by `|`.
JAXSCAN_INLINE auto compute_range_bits(const auto& op, const auto& state) {
  auto value = op.get_affine_map(state).second;
  using Range = SafeRange<RealOf<decltype(value)>>;
  using T = typename Range::T;
  using Bits = UnsignedOfSize<sizeof(T)>;
  constexpr Bits kHalfOfExponents = Bits(1) << (8 * sizeof(Bits) - 2);
  const auto bits = reinterpret<Bits>([&] {
    if constexpr (kIsComplex<decltype(value)>) {
      return bound_magnitude(value);
    } else {
      return value;
    }
  }());
  return (bits - jaxscan::reinterpret<Bits>(T(Range::kTiny))) |
         (bits - Bits(jaxscan::reinterpret<Bits>(T(Range::kLarge)) - kHalfOfExponents));
}

// `range_bits` is from `compute_range_bits`. Lanes with no element do not count.
template <class Bits, int W>
JAXSCAN_INLINE bool is_out_of_range(Pack<Bits, W> range_bits, const Pack<i32, W>& used_lanes) {
  return intersects(range_bits, convert<Bits>(used_lanes) & (Bits(1) << (8 * sizeof(Bits) - 2)));
}

// An operator that loads from this gets the step after the cursor's.
template <class Io>
struct NextStepCursor : Io {
  JAXSCAN_INLINE auto load(auto slot) const { return Io::load_next(slot); }
  JAXSCAN_INLINE auto reset() const { return typename Io::Mask(false); }  // It changes no gain.
};

// Sets in `flags` the bit of each lane that needs a sequential scan. `state` is the state after
// the step that `io` points at.
template <class Io>
JAXSCAN_INLINE void flag_lanes(const auto& op, const Io& io, const auto& state, u16& flags) {
  NextStepCursor<Io> next{io};
  const auto grows = is_growing(op, op.load(next)), large = is_large(op, state);
  // This is the usual case for a state of 0.
  if (!intersects(grows | large, grows | large)) [[likely]] {
    return;
  }
  const auto mask = (large | (grows & has_decayed(op, state) & (io.is_last() ^ true))) &
                    (io.table(io.map.used) < 0);
  if (!intersects(mask, mask)) return;
  u16 lanes = 0;
#pragma GCC unroll 1
  for (int lane = 0; lane < io.W; ++lane) lanes |= u16((mask.raw[lane] & 1) << lane);
  // Threads that take different tiles of a line share its flags.
  if (lanes & ~__atomic_load_n(&flags, __ATOMIC_RELAXED)) {
    __atomic_fetch_or(&flags, lanes, __ATOMIC_RELAXED);
    __atomic_store_n(io.params.has_flagged_lanes, true, __ATOMIC_RELAXED);
  }
}

// Scans the whole lines of one vector, which must hold only one step.
template <class Op>
__attribute__((flatten)) void scan_run_in_order(const ScanParams& params, const Run& run) {
  Cursor<Op> io(params, params.full, run, 0, 0);
  scan_in_order(Op{params.options}, io, stores_before<Op>(params.options), params.steps,
                [&] { io.advance(1); });
}

template <class Op>
constexpr ScanRun get_sequential_kernel() {
  if constexpr (kChecksRange<Op>) return scan_run_in_order<Op>;
  return nullptr;
}

}  // namespace
}  // namespace jaxscan::cpu
