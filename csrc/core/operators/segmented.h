// Adds resets to any operator, so that it scans each segment of a line separately.
#pragma once

#include "core/operator.h"

namespace jaxscan {

// Returns whether `store` gets the state before each step, and not the one after it.
template <class Op>
JAXSCAN_INLINE bool stores_before(const Options& options) {
  return Op::kStoresBefore || options.exclusive;
}

// The state is (holds a reset, the operator's state since the last one). What came before a reset
// is dropped by selection, not arithmetic, so its NaNs and infinities do not leak.
template <class Op>
struct Segmented {
  using Operands = typename Op::Operands;
  using Initial = typename Op::Initial;
  using Widest = typename Op::Widest;
  static constexpr const char* kOperandNames = Op::kOperandNames;
  static constexpr bool kStoresBefore = Op::kStoresBefore;
  static constexpr bool kAccumulates = jaxscan::kAccumulates<Op>;
  static constexpr bool kChecksRange = jaxscan::kChecksRange<Op>;

  Op op;

  JAXSCAN_INLINE auto load(auto& io) const { return Pair{io.reset(), op.load(io)}; }
  JAXSCAN_INLINE auto load_initial(auto& io) const {
    return Pair{io.splat(false), op.load_initial(io)};
  }
  JAXSCAN_INLINE auto identity(auto& io) const { return Pair{io.splat(false), op.identity(io)}; }

  template <class S>
  JAXSCAN_INLINE S combine(S earlier, S later) const {
    return {decltype(later.first)(earlier.first | later.first),
            select(later.first, later.second, op.combine(earlier.second, later.second))};
  }

  JAXSCAN_INLINE auto get_affine_map(auto state) const { return op.get_affine_map(state.second); }
  JAXSCAN_INLINE auto replace_value(auto state, auto value) const
    requires requires(const Op& inner) { inner.replace_value(state.second, value); }
  {
    return Pair{state.first, op.replace_value(state.second, value)};
  }

  JAXSCAN_INLINE void store(auto& io, auto state) const {
    if (!kStoresBefore && op.options.exclusive) {
      state.second = select(io.reset(), op.identity(io), state.second);
    }
    op.store(io, state.second);
  }
  JAXSCAN_INLINE void store_final(auto& io, auto state) const { op.store_final(io, state.second); }
};

template <class Op>
inline constexpr bool kIsSegmented = false;
template <class Op>
inline constexpr bool kIsSegmented<Segmented<Op>> = true;

}  // namespace jaxscan
