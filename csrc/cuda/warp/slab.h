// Moves a warp's tile of a slab between global memory and the runs of its lanes.
//
// Consecutive lanes move consecutive words, but each lane scans consecutive steps, so the tile is
// transposed in the warp's own part of shared memory. That needs no barrier, and leaves one scan
// across the lanes for a whole run, where loading straight into registers would need one for every
// word. The planner makes a run an odd number of words long, which puts the lanes in different
// banks.
#pragma once

#include "cuda/warp/lanes.h"

namespace jaxscan::cuda {

// `Step` is an integer type that can count the slab's steps. An int takes fewer instructions.
template <class Op, class Shape, class Step>
struct Slab {
  static constexpr int kSteps = Shape::kSteps, kColumns = Shape::kColumns;
  static constexpr int kTileSteps = kWarp * kSteps, kRunElements = kSteps * kColumns;
  using LaneRun = Run<Op, kSteps, kColumns>;

  Arrays arrays;
  char* shared;  // The buffers' offsets count from here.
  i64 line;      // The slab starts with this line.
  Step steps;    // It has this many in all its lines. A tile is named by its first in memory.

  // Returns the first step in memory of this lane's run, within a tile. Lanes go in scan order.
  JAXSCAN_DEVICE int run_start() const {
    return (arrays.reverse() ? kWarp - 1 - lane_index() : lane_index()) * kSteps;
  }

  // Maps a step of a run from scan order to memory order, or back.
  JAXSCAN_DEVICE int flip(int step) const { return arrays.reverse() ? kSteps - 1 - step : step; }

  // Returns the `locate` of a run in a slab of one line. kGrain is kSteps if the line fills the
  // tile, and otherwise 1.
  template <int kGrain>
  JAXSCAN_DEVICE auto in_one_line(Step tile) const {
    const Step start = tile + run_start();
    const int left = int(max_of<Step>(min_of<Step>(steps - start, kSteps + 1), 0));
    return [*this, start, left](int step) {
      const int offset = flip(step);
      const bool is_low = offset == 0 && start == 0;
      const bool is_high = (offset + 1) % kGrain == 0 && left == offset + 1;
      const bool exists = kGrain > 1 || offset < left, may_be_last = (step + 1) % kGrain == 0;
      return arrays.reverse()
                 ? Position{line, start + offset, is_high, is_low, exists, may_be_last}
                 : Position{line, start + offset, is_low, is_high, exists, may_be_last};
    };
  }

  JAXSCAN_DEVICE void start_copies(Step tile) const { move_tile<Role::kInput>(tile); }

  // Waits for the copies. Afterwards the warp may overwrite the inputs in shared memory.
  JAXSCAN_DEVICE void read(LaneRun& run, Step tile) const {
    wait_for_copies();
    sync_warp(kAllLanes);  // The tile is in shared memory.
    arrays.for_each_varying<Op, Role::kInput>([&](auto slot, auto bits) {
      const auto loaded =
          load_shared<Stored<decltype(bits), kRunElements>>(run_address(slot, sizeof(bits)));
      JAXSCAN_UNROLL(kRunElements)
      for (int i = 0; i < kRunElements; ++i) {
        run.elements[slot][i] = arrays.hold(slot, loaded, flip_element(i));
      }
      if constexpr (decltype(slot)::kReadsNext) read_next_step(run, tile, slot, bits);
    });
    sync_warp(kAllLanes);  // Every lane has its run.
  }

  JAXSCAN_DEVICE void write(LaneRun& run, Step tile) const {
    if constexpr (!kReduces<Op>) {
      arrays.for_each_varying<Op, Role::kOutput>([&](auto slot, auto bits) {
        Tuple<Held<decltype(slot)>, kRunElements> results;
        JAXSCAN_UNROLL(kRunElements)
        for (int i = 0; i < kRunElements; ++i) results.at[i] = run.elements[slot][flip_element(i)];
        store_shared(run_address(slot, sizeof(bits)), arrays.encode<decltype(bits)>(slot, results));
      });
    }
    sync_warp(kAllLanes);  // The results are in shared memory, and so are those of whole lines.
    if constexpr (!kReduces<Op>) move_tile<Role::kOutput>(tile);
  }

  // Writes the staged results of the slab's lines, after the last tile. Consecutive lanes write
  // consecutive ones.
  JAXSCAN_DEVICE void write_line_results(int lines) const {
    for_each_operand<Op>([&]<class Slot>(Slot slot) {
      if constexpr (Slot::kRole == Role::kLineOutput) {
        if (!arrays.has(slot)) return;
        using T = typename Slot::Type;
        const char* staged = shared + arrays[slot].shared_offset;
        JAXSCAN_UNROLL(2)
        for (int i = lane_index(); i < lines * kColumns; i += kWarp) {
          store_aligned(arrays.address(slot, line + i / kColumns, i % kColumns),
                        load_shared<T>(staged + i * int(sizeof(T))));
        }
      }
    });
  }

 private:
  JAXSCAN_DEVICE int flip_element(int i) const {
    return flip(i / kColumns) * kColumns + i % kColumns;
  }

  JAXSCAN_DEVICE char* run_address(auto slot, int element_bytes) const {
    return shared + (arrays[slot].shared_offset + run_start() * kColumns * element_bytes);
  }

  // The step after a run is the next lane's first. The last lane finds it in the next tile.
  JAXSCAN_DEVICE void read_next_step(LaneRun& run, Step tile, auto slot, auto bits) const {
    using Bits = decltype(bits);
    const Step next = arrays.reverse() ? tile - 1 : tile + kTileSteps;
    JAXSCAN_UNROLL(kColumns)
    for (int column = 0; column < kColumns; ++column) {
      auto& element = run.elements[slot][kRunElements + column];
      element = from_lane(run.elements[slot][column], (lane_index() + 1) % kWarp);
      if (lane_index() == kWarp - 1 && next >= 0 && next < steps) {
        const char* from = arrays.address(slot, line, column) + i64(next) * kColumns * sizeof(Bits);
        element = arrays.hold(slot, load_aligned<Bits>(from));
      }
    }
  }

  template <Role kRole>
  JAXSCAN_DEVICE void move_tile(Step tile) const {
    constexpr bool kOutward = kRole == Role::kOutput;
    const int count = int(max_of<Step>(min_of<Step>(steps - tile, kTileSteps), 0));
    arrays.for_each_varying<Op, kRole>([&](auto slot, auto bits) {
      constexpr int kStepBytes = kColumns * sizeof(bits);
      char* staged = shared + arrays[slot].shared_offset;
      char* global = arrays.address(slot, line, 0) + i64(tile) * kStepBytes;
      const int bytes = count * kStepBytes;
      arrays.with_word_of(slot, [&](auto size) {
        constexpr int kBytes = decltype(size)::value;
        constexpr int kRounds = ceil_div(kSteps * kStepBytes, kBytes);
        const int own = lane_index() * kBytes, whole = bytes & -kBytes;
        char *own_staged = opaque_shared(staged + own), *own_global = opaque_global(global + own);
        JAXSCAN_UNROLL(kRounds)
        for (int round = 0; round < kRounds; ++round) {
          const int at = round * kWarp * kBytes;
          if (at < whole - own) move<kOutward, kBytes>(own_staged + at, own_global + at);
        }
        // A slab may end within a word.
        if (kStepBytes % kBytes != 0 && whole != bytes) {
          const int at = whole + lane_index();
          if (at < bytes) move<kOutward, 1>(staged + at, global + at);
        }
      });
    });
  }
};

}  // namespace jaxscan::cuda
