// Passes values between the lanes of a warp. All 32 lanes must make each of these calls together.
#pragma once

#include "cuda/thread/scan.h"

namespace jaxscan::cuda {

inline constexpr u32 kAllLanes = ~0u;

// The shuffle tells the compiler that the lanes agree, and so that a branch on this is uniform.
JAXSCAN_DEVICE int warp_index() { return int(shuffle(kAllLanes, u32(thread_index()) / kWarp, 0)); }

// A value that does not fill its last word is padded.
template <class T>
JAXSCAN_DEVICE T map_words(const T& value, auto function) {
  constexpr int kWords = ceil_div<int>(sizeof(T), 4);
  u32 words[kWords] = {};
  copy_bytes(words, &value, sizeof(T));
  for_each_index<kWords>([&](int i) { words[i] = function(words[i]); });
  T result;
  copy_bytes(&result, words, sizeof(T));
  return result;
}

template <class T>
JAXSCAN_DEVICE T from_lane(const T& value, int lane) {
  return map_words(value, [&](u32 word) { return shuffle(kAllLanes, word, lane); });
}

template <class T>
JAXSCAN_DEVICE T from_earlier_lane(const T& value, int distance) {
  return map_words(value, [&](u32 word) { return shuffle_up(kAllLanes, word, distance); });
}

// This is the inclusive scan of one Segmented state from each of the first kLanes lanes. The flags
// are not shuffled: one vote tells each lane how far back its segment starts.
template <class State, int kLanes = kWarp>
struct LaneScan {
  u32 starts;  // This has a bit for each lane whose own state holds a reset.
  decltype(State::second) payload;

  JAXSCAN_DEVICE LaneScan(const auto& op, const State& state)
      : starts(vote(kAllLanes, state.first)), payload(state.second) {
    const int lane = lane_index();
    const int reach = leading_zeros((starts | 1) << (kWarp - 1 - lane));
    JAXSCAN_UNROLL(5)
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const auto earlier = from_earlier_lane(payload, distance);
      if (distance <= reach) payload = op.op.combine(earlier, payload);
    }
  }

  // Returns the total of the lanes up to this one.
  JAXSCAN_DEVICE State own() const { return {holds_reset(lane_index()), payload}; }

  // Returns the total of the lanes up to `lane`.
  JAXSCAN_DEVICE State at(int lane) const { return {holds_reset(lane), from_lane(payload, lane)}; }

  // Returns the total of the lanes before this one.
  JAXSCAN_DEVICE Prefix<State> before() const {
    const bool flag = (starts & ((1u << lane_index()) - 1)) != 0;
    return {{flag, from_earlier_lane(payload, 1)}, lane_index() > 0};
  }

 private:
  JAXSCAN_DEVICE bool holds_reset(int lane) const { return starts << (kWarp - 1 - lane) != 0; }
};

}  // namespace jaxscan::cuda
