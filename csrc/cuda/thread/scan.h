// Scans one column of a run, in four stages: load its terms, scan them alone, put the state before
// the run in front of each, and store the results. Each family has its own way to find that state.
//
// Operators have no identity that could stand for "no state". Instead the first step of a line is
// flagged as a reset, so whatever comes before it is dropped.
#pragma once

#include "core/accumulator.h"
#include "core/range_check.h"
#include "cuda/thread/run.h"

namespace jaxscan::cuda {

// The first is the state before the run. Each of the others is a step's term at first, and the
// state after that step in the end.
template <class Op, int kSteps>
using RunStates = Tuple<StateOf<Op>, kSteps + 1>;

// `locate(step)` gives the Position of each step of the run.
template <class Op, class Run>
JAXSCAN_DEVICE RunStates<Op, Run::kSteps> load_terms(const Op& op, Run& run, int column,
                                                     const auto& locate) {
  RunStates<Op, Run::kSteps> states{};
  run.max_gain = 0;
  JAXSCAN_UNROLL(Run::kSteps)
  for (int step = 0; step < Run::kSteps; ++step) {
    const RunCursor<Run> io{run, locate(step), step, column};
    StateOf<Op> term = op.load(io);
    if constexpr (kChecksRange<Op>) {
      const auto gain = measure_gain(op, term);
      if (io.place.exists) run.max_gain = JAXSCAN_MATH(fmaxf)(run.max_gain, float(gain));
    }
    if (io.place.is_first && io.has(typename Op::Initial{})) {
      term = op.combine(op.load_initial(io), term);
    }
    states.at[step + 1] = {bool(term.first | io.place.is_first), term.second};
  }
  return states;
}

// Returns the run's total. Sums go in blocks, as in core/accumulator.h.
template <class Op, class State, int kSize>
JAXSCAN_DEVICE State scan_terms(const Op& op, Tuple<State, kSize>& states) {
  constexpr int kBlock = kAccumulates<Op> ? kBlockSteps<Op> : kSize;
  State block{};
  JAXSCAN_UNROLL(kSize)
  for (int step = 0; step < kSize - 1; ++step) {
    State& state = states.at[step + 1];
    block = step % kBlock == 0 ? state : op.combine(block, state);
    state = step < kBlock ? block : op.combine(states.at[step / kBlock * kBlock], block);
  }
  return states.at[kSize - 1];
}

// This is the total of what comes before a run, which is built from its latest part backwards.
template <class State>
struct Prefix {
  State state;
  bool exists;

  JAXSCAN_DEVICE void prepend(const auto& op, const State& earlier) {
    state = select(exists, op.combine(earlier, state), earlier);
    exists = true;
  }
};

template <class State, int kSize>
JAXSCAN_DEVICE void apply_prefix(const auto& op, const State& prefix, Tuple<State, kSize>& states) {
  states.at[0] = prefix;
  JAXSCAN_UNROLL(kSize)
  for (int i = 1; i < kSize; ++i) states.at[i] = op.combine(prefix, states.at[i]);
}

// Applies core/range_check.h to a run's final states. Within a block of `scan_terms` the steps are
// taken in order, and an overflow lasts, so only the state at its end can be too large.
template <class Op, class Run>
JAXSCAN_DEVICE bool is_run_flagged(const Op& op, const Run& run, const auto& locate,
                                   const RunStates<Op, Run::kSteps>& states) {
  // A generated operator may hold resets in its own state.
  const bool has_resets = kIsGenerated<Op> || run.arrays.has(Resets{});
  bool is_flagged = false;
  JAXSCAN_UNROLL(Run::kSteps)
  for (int step = 0; step < Run::kSteps; ++step) {
    const Position position = locate(step);
    if (has_resets || position.may_be_last || (step + 1) % 16 == 0) {
      is_flagged |= position.exists & is_large(op, states.at[step + 1]);
    }
  }
  if (run.max_gain > SafeRange<float>::kUnitGain) [[unlikely]] {
    // The gain of every state would cost a product for each step. Unless the run's gains are large,
    // that of its last state is near enough.
    bool has_tiny_state = false, may_have_decayed = run.max_gain > 2;
    JAXSCAN_UNROLL(Run::kSteps)
    for (int step = 0; step < Run::kSteps; ++step) {
      const Position position = locate(step);
      has_tiny_state |= position.exists & !position.is_first & is_tiny(op, states.at[step]);
      if (position.may_be_last) {
        may_have_decayed |= position.exists & has_small_gain(op, states.at[step + 1]);
      }
    }
    is_flagged |= has_tiny_state & may_have_decayed;
  }
  return is_flagged;
}

template <class Op, class Run>
JAXSCAN_DEVICE void store_results(const Op& op, Run& run, int column, const auto& locate,
                                  const RunStates<Op, Run::kSteps>& states) {
  if constexpr (kChecksRange<Op>) {
    run.flagged_columns |= u32(is_run_flagged(op, run, locate, states)) << column;
  }
  JAXSCAN_UNROLL(Run::kSteps)
  for (int step = 0; step < Run::kSteps; ++step) {
    const RunCursor<Run> io{run, locate(step), step, column};
    StateOf<Op> stored = states.at[step + 1];
    if (stores_before<Op>(run.arrays.options())) {
      stored = states.at[step];
      if (io.place.is_first) {
        stored = io.has(typename Op::Initial{}) ? op.load_initial(io) : op.identity(io);
      }
    }
    op.store(io, stored);
    if (io.is_last()) op.store_final(io, states.at[step + 1]);
  }
}

// This is what the threads that share a tile learn from each other's totals.
template <class State>
struct Joined {
  Prefix<State> before;  // This is the total of the tile's earlier runs.
  State total;           // This is that of the whole tile.
};

// Scans the tiles of one column in order, and keeps their total.
template <class Op>
struct SerialScan {
  Accumulator<StateOf<Op>, kBlockSteps<Op>> carry;

  // Turns terms into states. `join(op, total)` takes the run's total, and returns a Joined.
  JAXSCAN_DEVICE void scan(const Op& op, auto& states, auto& join) {
    Joined<StateOf<Op>> joined = join(op, scan_terms(op, states));
    joined.before.prepend(op, carry.total);
    apply_prefix(op, joined.before.state, states);
    carry.add(op, joined.total);
  }
};

}  // namespace jaxscan::cuda
