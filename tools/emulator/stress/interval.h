// This operator detects any mistake of order. Its state is an interval that merges only with the
// one just after it. Any operand that is swapped, repeated, dropped or stale breaks it for good.
#pragma once

#include "core/operators/cumulative.h"

namespace jaxscan::emulator {

inline constexpr u64 kBroken = 0xbad0bad0'0bad0badull;

constexpr u64 interval(u32 first, u32 last) { return u64(first) << 32 | last; }

struct Adjoining : StateIsValue {
  static u64 unit() { return 0; }
  static u64 combine(u64 earlier, u64 later) {
    const bool adjoin = earlier != kBroken && later != kBroken && u32(earlier + 1) == later >> 32;
    return adjoin ? interval(u32(earlier >> 32), u32(later)) : kBroken;
  }
};

// It goes through the blocks that only sums of floats otherwise take.
struct Interval : Cumulative<u64, Adjoining> {
  static constexpr bool kAccumulates = true;
};

}  // namespace jaxscan::emulator
