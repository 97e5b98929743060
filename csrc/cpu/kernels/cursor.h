// A cursor is the `io` of core/operator.h on the CPU. It points at one vector of a run.
#pragma once

#include "core/operators/segmented.h"
#include "cpu/kernel.h"
#include "cpu/kernels/tuning.h"
#if defined(JAXSCAN_GENERATED)
#include "cpu/simd/words.h"
#else
#include "cpu/simd/memory.h"
#endif

namespace jaxscan::cpu {
namespace {

// Kernels copy what they need into it. A copy cannot alias the outputs, so it stays in registers.
// Unless kPlain is kAbsent, it is LaneMap::plain, and the step operands' types are not checked. If
// kFull is set too, every lane has an element of each.
template <class Op, DType kPlain = DType::kAbsent, bool kFull = false>
struct Cursor {
  static constexpr int W = kVectorBytes / sizeof(typename Op::Widest);
  using Mask = Pack<bool, W>;

  template <class Slot>
  static constexpr bool is_plain = kPlain != DType::kAbsent && !is_per_line(Slot::kRole);
  template <class Slot>
  static constexpr DType plain_type = Slot::kType == DType::kF32 ? kPlain : Slot::kType;

  struct Stream {
    char* address;
    i64 stride;
    i64 lookahead;
    int count;
    DType type;
    bool rearranged;
  };

  const ScanParams& params;
  const LaneMap& map;
  i64 step;
  i64 last_step;
  Stream streams[Op::Operands::kSize];

  // It starts at vector `index` of a run.
  JAXSCAN_INLINE Cursor(const ScanParams& params, const LaneMap& map, const Run& run, i64 index,
                        i64 step)
      : params(params), map(map), step(step), last_step(params.steps - 1) {
    for_each_operand<Op>([&](auto operand) {
      constexpr int kSlot = operand.kSlot;
      const Access& access = map.access[kSlot];
      const i64 stride = params.run_strides[kSlot];
      streams[kSlot] = {run.origin[kSlot] + index * stride,
                        stride,
                        params.lookahead[kSlot],
                        access.count,
                        access.type,
                        access.rearranged};
    });
  }

  JAXSCAN_INLINE void advance(int steps) {
    step += steps;
    for_each_operand<Op>(
        [&](auto operand) { streams[operand.kSlot].address += streams[operand.kSlot].stride; });
  }

  static JAXSCAN_INLINE Pack<i32, W> table(const LaneTable& table) {
    Pack<i32, W> lanes;
    __builtin_memcpy(&lanes.raw, table.lanes, sizeof(lanes));
    return lanes;
  }

  static JAXSCAN_INLINE auto splat(auto state) {
    return map_leaves([](auto scalar) { return Pack<decltype(scalar), W>(scalar); }, state);
  }

  template <class Slot>
  JAXSCAN_INLINE bool has(Slot) const {
    return is_plain<Slot> || kIsWords<typename Slot::Type> ||
           streams[Slot::kSlot].type != DType::kAbsent;
  }

  template <class Slot>
  JAXSCAN_INLINE auto load(Slot slot, i64 offset = 0) const {
    if constexpr (!kIsWords<typename Slot::Type>) {
      if (!has(slot)) [[unlikely]] {
        return splat(typename Slot::Type{});
      }
    }
    const Stream& stream = streams[Slot::kSlot];
    prefetch(slot);
    if (is_plain<Slot>) {
      return load_pack<Slot, W>(stream.address + offset, kFull ? W : stream.count,
                                plain_type<Slot>);
    }
    auto value = load_pack<Slot, W>(stream.address + offset, stream.count, stream.type);
    if (stream.rearranged) [[unlikely]] {
      value = permute(value, table(map.access[Slot::kSlot].table));
    }
    return value;
  }

  template <class Slot>
  JAXSCAN_INLINE auto load_next(Slot slot) const {
    // A step further on would be outside the line. What there is to read is in this vector.
    const auto value = load(slot, reaches_last() ? 0 : params.next_strides[Slot::kSlot]);
    return reaches_last() ? permute(value, table(map.next)) : value;
  }

  template <class Slot>
  JAXSCAN_INLINE void store(Slot slot, auto value) const {
    if (!has(slot)) [[unlikely]] {
      return;
    }
    const Stream& stream = streams[Slot::kSlot];
    prefetch(slot);
    if (is_plain<Slot>) {
      return store_pack<Slot, W>(stream.address, kFull ? W : stream.count, plain_type<Slot>, value);
    }
    if (is_per_line(Slot::kRole)) value = permute(value, table(map.access[Slot::kSlot].table));
    store_pack<Slot, W>(stream.address, stream.count, stream.type, value);
  }

  // The processor's own prefetcher does not run far enough ahead of loops that do this much work.
  template <class Slot>
  JAXSCAN_INLINE void prefetch(Slot) const {
    if constexpr (!is_per_line(Slot::kRole)) {
      const char* ahead = streams[Slot::kSlot].address + streams[Slot::kSlot].lookahead;
      constexpr int kLines = ceil_div<int>(W * sizeof(typename Slot::Type), 64);
      // This must not be in a lambda: GCC sees no effect in one that only prefetches, and drops the
      // call.
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + 64 * line);
    }
  }

  JAXSCAN_INLINE Mask reset() const {
    if constexpr (kIsSegmented<Op>) {
      return load(Resets{});
    } else {
      return false;
    }
  }

  JAXSCAN_INLINE bool reaches_last() const { return step == last_step; }
  JAXSCAN_INLINE Mask is_last() const { return Mask(reaches_last()) & (table(map.next) < 0); }

  template <class Index>
  JAXSCAN_INLINE Pack<Index, W> position(Index) const {
    const i64 vector = params.options.reverse ? last_step - step : step;
    return convert<Index>(table(map.step)) + Index(vector * params.steps_per_vector);
  }
};

template <class Op>
using StateOf = decltype(Op{}.load(*static_cast<Cursor<Op>*>(nullptr)));

}  // namespace
}  // namespace jaxscan::cpu
