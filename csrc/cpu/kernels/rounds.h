// Scans the steps within a vector, in rounds of shuffles.
//
// In general a lane joins the one that is 1, 2, 4 and then 8 steps earlier. If the vector is W
// consecutive steps, the later half of each block of 2, 4, 8 and then 16 joins the last lane of the
// earlier half (Sklansky's network). Its first rounds stay within 16 bytes, where shuffles are
// cheap.
#pragma once

#include "cpu/kernels/cursor.h"

namespace jaxscan::cpu {
namespace {

template <class Op>
JAXSCAN_INLINE bool is_consecutive(const ScanParams& params, const LaneMap& map) {
  return params.steps_per_vector == Cursor<Op>::W && &map == &params.full;
}

constexpr bool in_later_half(int lane, int half, bool reverse) { return !(lane & half) == reverse; }

constexpr int end_of_earlier_half(int lane, int half, bool reverse) {
  return (lane & -2 * half) + half - !reverse;
}

struct HalvesTables {
  // The first is for a forward scan, and the second for a reversed one.
  LaneTable earlier[2][kMaxRounds];

  constexpr HalvesTables() : earlier{} {
    for (int reverse = 0; reverse < 2; ++reverse) {
      for (int round = 0; round < kMaxRounds; ++round) {
        for (int lane = 0, half = 1 << round; lane < kMaxLanes; ++lane) {
          earlier[reverse][round].lanes[lane] =
              in_later_half(lane, half, reverse) ? end_of_earlier_half(lane, half, reverse) : -1;
        }
      }
    }
  }
};
constexpr HalvesTables kHalves;

// Returns a table for each round, of the lane that each lane joins.
template <class Op>
JAXSCAN_INLINE const LaneTable* round_tables(const ScanParams& params, const LaneMap& map) {
  return is_consecutive<Op>(params, map) ? kHalves.earlier[params.options.reverse] : map.earlier;
}

template <int kHalf, bool kReverse>
constexpr int joined_lane(int lane) {
  return end_of_earlier_half(lane, kHalf, kReverse);
}
template <int kLane>
constexpr int one_lane(int) {
  return kLane;
}
template <int W, int kHalf, bool kReverse>
constexpr int later_halves(int lane) {
  return in_later_half(lane, kHalf, kReverse) ? W + lane : lane;
}

template <auto kSource, class State>
JAXSCAN_INLINE State rearrange(const State& state) {
  return map_leaves([](auto leaf) { return shuffle<kSource>(leaf, leaf); }, state);
}

// Runs the rounds of `kHalves`, with shuffles that are known at compile time. The vectors of a
// group take turns, because one alone is a chain that is too long for the processor to overlap with
// the next.
template <int W, bool kReverse, int kHalf = 1, class State, int kGroup>
JAXSCAN_INLINE void scan_consecutive(const auto& op, State (&group)[kGroup]) {
  repeat<kGroup>([&](int i) {
    const State joined = op.combine(rearrange<joined_lane<kHalf, kReverse>>(group[i]), group[i]);
    group[i] =
        map_leaves([](auto a, auto b) { return shuffle<later_halves<W, kHalf, kReverse>>(a, b); },
                   group[i], joined);
  });
  if constexpr (2 * kHalf < W) scan_consecutive<W, kReverse, 2 * kHalf>(op, group);
}

}  // namespace
}  // namespace jaxscan::cpu
