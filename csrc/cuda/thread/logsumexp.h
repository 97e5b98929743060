// Makes cumlogsumexp cheaper in the families. Its combine costs an exponential, and a scan in
// parallel makes two combines for each step.
#pragma once

#include "core/operators/cumulative.h"
#include "core/operators/recurrence.h"
#include "cuda/thread/scan.h"

namespace jaxscan::cuda {

template <class T>
struct Larger : StateIsValue {
  static JAXSCAN_DEVICE T combine(T earlier, T later) {
    if constexpr (kSame<T, float>) {
      return JAXSCAN_MATH(fmaxf)(earlier, later);
    } else {
      return JAXSCAN_MATH(fmax)(earlier, later);
    }
  }
};

// A serial scan needs only one exponential for each step, because it can find the running peaks
// first. With w = exp(-|x - peak|) for the peak before a step, the rest then follows a linear
// recurrence: it becomes w rest + w if the step is a new peak, and rest + w if it is not. The peaks
// skip a NaN, but it makes w NaN, and so every later rest.
//
// On a slow ramp every w is near 1 and rounds the same way, so a long product of them would drift.
// The factor of a whole run, and that of a whole tile, each come from one exponential instead.
template <class T, class Functions>
struct SerialScan<Segmented<Cumulative<T, LogAddition<T, Functions>>>> {
  using Addition = LogAddition<T, Functions>;
  using Peaks = Segmented<Cumulative<T, Larger<T>>>;
  using Rests = Segmented<Recurrence<T>>;

  SerialScan<Peaks> peak_scan;
  SerialScan<Rests> rest_scan;

  template <class State, int kSize>
  JAXSCAN_DEVICE void scan(const auto&, Tuple<State, kSize>& states, auto& join) {
    Tuple<StateOf<Peaks>, kSize> peaks{};
    JAXSCAN_UNROLL(kSize)
    for (int i = 1; i < kSize; ++i) peaks.at[i] = {states.at[i].first, states.at[i].second.first};
    const T earlier_peak = peak_scan.carry.total.second;
    peak_scan.scan(Peaks{}, peaks, join);

    Tuple<StateOf<Rests>, kSize> rests{};
    JAXSCAN_UNROLL(kSize)
    for (int i = 1; i < kSize; ++i) {
      const bool starts = states.at[i].first;
      const T x = states.at[i].second.first, peak = peaks.at[i - 1].second;
      const T gap = x == peak ? T(0) : x - peak;  // Equal infinities would subtract to NaN.
      const T weight = Functions::exp(-T(JAXSCAN_MATH(fabs)(gap)));
      rests.at[i] = {starts,
                     {gap > 0 ? weight : T(1), starts ? states.at[i].second.second : weight}};
    }
    // After a reset the peak can fall, but the factor of a total with a reset is never used.
    const auto join_rests = [&](const Rests& op, StateOf<Rests> total) {
      total.second.first = Addition::weight(peaks.at[0].second, peaks.at[kSize - 1].second);
      auto joined = join(op, total);
      joined.total.second.first = Addition::weight(earlier_peak, peak_scan.carry.total.second);
      return joined;
    };
    rest_scan.scan(Rests{}, rests, join_rests);

    JAXSCAN_UNROLL(kSize)
    for (int i = 0; i < kSize; ++i) {
      states.at[i].second = {peaks.at[i].second, rests.at[i].second.second};
    }
  }
};

// These are good to about 1 part in 30,000, which is far finer than a 16-bit float.
struct CoarseFunctions {
  static JAXSCAN_DEVICE float exp(float x) { return approximate_exp2(x * 1.44269504f); }

  static JAXSCAN_DEVICE float log1p(float x) {
    return x < 1.0f / 128 ? mul_add(x * x, -0.5f, x) : approximate_log2(1 + x) * 0.693147181f;
  }
};

#if defined(JAXSCAN_FORMATS)
template <class Op>
inline constexpr bool kStoresHalves = size_of(DType(fixed_format(Op::Out::kSlot).type)) == 2;
#else
template <class Op>
inline constexpr bool kStoresHalves = false;
#endif

template <class Op>
struct Coarse {
  using Type = Op;
};
template <class T>
  requires kStoresHalves<Logsumexp<T>>
struct Coarse<Segmented<Cumulative<T, LogAddition<T, PreciseFunctions<T>>>>> {
  using Type = Segmented<Cumulative<T, LogAddition<T, CoarseFunctions>>>;
};

// This is the operator itself, except for a cumlogsumexp whose results have 16 bits.
template <class Op>
using Coarsened = typename Coarse<Op>::Type;

}  // namespace jaxscan::cuda
