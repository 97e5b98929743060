// A run is the steps that one thread of a family takes from a tile. It lives in registers: every
// loop over it is unrolled, so that each index is a constant.
#pragma once

#include "cuda/thread/arrays.h"

namespace jaxscan::cuda {

template <class Slot, int kCount>
struct Elements {
  Held<Slot> at[is_per_line(Slot::kRole) ? 1 : kCount];
};

// This has an array for each operand. The compiler drops those that are not used.
template <class Operands, int kCount>
struct Registers;
template <class... Slots, int kCount>
struct Registers<List<Slots...>, kCount> : Elements<Slots, kCount>... {
  template <class Slot>
  JAXSCAN_DEVICE Held<Slot> (&operator[](Slot)) [is_per_line(Slot::kRole) ? 1 : kCount] {
    return static_cast<Elements<Slot, kCount>&>(*this).at;
  }
};

// This says where a step of a run is. A run may reach past the end of the data. Such a step has any
// values, but `line` is still one that exists, and `is_last` is false.
struct Position {
  i64 line;
  i64 step;  // It counts in memory order.
  bool is_first;
  bool is_last;
  bool exists = true;
  bool may_be_last = true;  // It is known at compile time.
  int result = 0;           // This is the line's place among the staged results.
};

template <class Op, int kSteps_, int kColumns_>
struct Run {
  static constexpr int kSteps = kSteps_, kColumns = kColumns_;

  Arrays arrays;
  i64 first_column = 0;
  // Unless this is negative, the lines' results are staged at this offset in shared memory.
  int staging = -1;
  // The elements lie as [step][column], in scan order. The extra step is for `load_next`.
  Registers<typename Op::Operands, (kSteps + 1) * kColumns> elements{};
  // These two are for core/range_check.h: the largest `measure_gain` in the column that is being
  // scanned, and a bit for each column that needs a sequential scan.
  float max_gain = 0;
  u32 flagged_columns = 0;
};

// This is the `io` of core/operator.h, at one element of a run.
template <class Run>
struct RunCursor {
  Run& run;
  Position place;
  int step;  // This and `column` count within the run.
  int column;

  JAXSCAN_DEVICE bool has(auto slot) const { return run.arrays.has(slot); }
  JAXSCAN_DEVICE bool reset() const { return load(Resets{}); }
  JAXSCAN_DEVICE bool is_last() const { return place.is_last; }
  JAXSCAN_DEVICE bool reaches_last() const { return place.is_last; }

  template <class State>
  static JAXSCAN_DEVICE State splat(State state) {
    return state;
  }

  template <class Index>
  JAXSCAN_DEVICE Index position(Index) const {
    return Index(place.step);
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> load(Slot slot, int ahead = 0) const {
    if (!has(slot)) return {};
    const Arrays& arrays = run.arrays;
    if constexpr (!is_per_line(Slot::kRole)) {
      if (arrays.varies(slot)) return arrays.decode(slot, element(slot, ahead));
    }
    Held<Slot> held;
    arrays.with_bits_of(slot, [&](auto bits) {
      held = arrays.hold(slot, load_aligned<decltype(bits)>(line_address(slot)));
    });
    return arrays.decode(slot, held);
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> load_next(Slot slot) const {
    static_assert(Slot::kReadsNext);
    return load(slot, 1);
  }

  template <class Slot>
  JAXSCAN_DEVICE void store(Slot slot, const ValueOf<Slot>& value) const {
    using T = typename Slot::Type;
    if constexpr (!is_per_line(Slot::kRole)) {
      element(slot, 0) = pack<T>(value);
    } else if (has(slot) && run.staging >= 0) {
      const int offset = (place.result * Run::kColumns + column) * int(sizeof(T));
      store_shared(shared_memory() + (run.staging + run.arrays[slot].shared_offset + offset),
                   pack<T>(value));
    } else if (has(slot)) {
      store_aligned(line_address(slot), pack<T>(value));
    }
  }

 private:
  template <class Slot>
  JAXSCAN_DEVICE Held<Slot>& element(Slot slot, int ahead) const {
    return run.elements[slot][(step + ahead) * Run::kColumns + column];
  }

  JAXSCAN_DEVICE char* line_address(auto slot) const {
    return run.arrays.address(slot, place.line, run.first_column + column);
  }
};

}  // namespace jaxscan::cuda
