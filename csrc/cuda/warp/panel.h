// Moves a thread's run of a panel between global memory and its registers. The lanes of a warp take
// 32 neighbouring columns, an element each, so a panel may have any width and alignment.
#pragma once

#include "cuda/warp/lanes.h"

namespace jaxscan::cuda {

// A run is named by `done`, the number of steps that come before it in scan order.
template <class Op, int kSteps>
struct Panel {
  using LaneRun = Run<Op, kSteps, 1>;

  Arrays arrays;
  i64 line;
  i64 column;  // A lane beyond the last column repeats that one, and stores nothing.
  bool has_column;

  JAXSCAN_DEVICE Panel(const Arrays& arrays, u32 line_group)
      : arrays(arrays),
        line(line_group / arrays.grid.panels),
        column(i64(line_group % arrays.grid.panels) * kWarp + lane_index()),
        has_column(column < arrays.grid.inner) {
    column = min_of(column, arrays.grid.inner - 1);
  }

  JAXSCAN_DEVICE void load(LaneRun& run, i64 done) const {
    const int left = steps_left(done);
    if (left >= kSteps) {
      load_steps<true>(run, done, left);
    } else {
      load_steps<false>(run, done, left);
    }
  }

  // With kWhole, the line must not end before the run does.
  template <bool kWhole>
  JAXSCAN_DEVICE void store(LaneRun& run, i64 done) const {
    if (!has_column) return;
    const int left = steps_left(done);
    arrays.for_each_varying<Op, Role::kOutput>([&](auto slot, auto bits) {
      char* first = address(slot, done);
      JAXSCAN_UNROLL(kSteps)
      for (int step = 0; step < kSteps; ++step) {
        const Tuple<Held<decltype(slot)>, 1> result{{run.elements[slot][step]}};
        if (kWhole || step < left) {
          store_aligned(first + i64(stride(slot)) * step,
                        arrays.encode<decltype(bits)>(slot, result));
        }
      }
    });
  }

  // Returns the `locate` of a run. kWhole is as above.
  template <bool kWhole>
  JAXSCAN_DEVICE auto locate(i64 done) const {
    return [*this, done, left = steps_left(done)](int step) {
      const bool may_be_last = !kWhole || step == kSteps - 1;
      const bool is_last = may_be_last && left == step + 1 && has_column;
      return Position{line,    in_memory(done + step), step == 0 && done == 0,
                      is_last, kWhole || step < left,  may_be_last};
    };
  }

 private:
  JAXSCAN_DEVICE int steps_left(i64 done) const {
    return int(max_of<i64>(min_of<i64>(arrays.grid.length - done, kSteps + 1), 0));
  }

  JAXSCAN_DEVICE i64 in_memory(i64 step) const {
    return arrays.reverse() ? arrays.grid.length - 1 - step : step;
  }

  JAXSCAN_DEVICE int stride(auto slot) const {
    return arrays.reverse() ? -arrays.format(slot).step_stride : arrays.format(slot).step_stride;
  }

  JAXSCAN_DEVICE char* address(auto slot, i64 step) const {
    return arrays.address(slot, line, column) + in_memory(step) * arrays.format(slot).step_stride;
  }

  template <bool kWhole>
  JAXSCAN_DEVICE void load_steps(LaneRun& run, i64 done, int left) const {
    arrays.for_each_varying<Op, Role::kInput>([&](auto slot, auto bits) {
      constexpr int kCount = kSteps + decltype(slot)::kReadsNext;
      const char* first = address(slot, done);
      JAXSCAN_UNROLL(kCount)
      for (int step = 0; step < kCount; ++step) {
        if ((kWhole && step < kSteps) || step < left) {
          const auto loaded = load_aligned<decltype(bits)>(first + i64(stride(slot)) * step);
          run.elements[slot][step] = arrays.hold(slot, loaded);
        }
      }
    });
  }
};

}  // namespace jaxscan::cuda
