// This is the general way to scan a run. It makes several short passes over a batch of states in
// the first-level cache. Within a pass the vectors are independent, so a combine is bound by
// throughput and not by latency.
#pragma once

#include "core/accumulator.h"
#include "cpu/kernels/range_check.h"
#include "cpu/kernels/rounds.h"

namespace jaxscan::cpu {
namespace {

// A batch has this many vectors. Wide states take fewer, but still whole squares (squares.h).
template <class Op>
constexpr int kBatch =
    min_of<int>(kIsCostly<Op> ? 64 : 32,
                max_of<int>(1, (32 << 10) / sizeof(StateOf<Op>) / Cursor<Op>::W) * Cursor<Op>::W);

template <class Op>
__attribute__((flatten)) void combine_states(const Options& options, const void* earlier,
                                             const void* later, void* result, int count) {
  using State = StateOf<Op>;
  const Op op{options};
  for (int i = 0; i < count; ++i) {
    static_cast<State*>(result)[i] =
        op.combine(static_cast<const State*>(earlier)[i], static_cast<const State*>(later)[i]);
  }
}

// This is the running total of a tile along one line. Squares advance it in a few large steps,
// which need no blocks.
template <class Op>
using LineTotal = Accumulator<StateOf<Op>, kTransposes<Op> ? 1 : kBlockSteps<Op>>;

// A batch is vectors [begin, begin + size) of a run, which share a lane map.
template <class Op, bool kAlong>
struct Batch {
  using State = StateOf<Op>;
  using Io = Cursor<Op>;

  const Op& op;
  const ScanParams& params;
  const Run& run;
  const LaneMap& map;
  int begin;
  int size;
  State* states;
  LineTotal<Op>* line_total = nullptr;  // Its blocks carry on from one batch of a run to the next.

  JAXSCAN_INLINE Io cursor(int i = 0) const {
    return {params, map, run, begin + i, run.step + (kAlong ? begin + i : 0)};
  }
  JAXSCAN_INLINE bool starts_tile() const { return kAlong ? begin == 0 : run.starts_tile; }
  JAXSCAN_INLINE bool starts_from_initial() const {
    return run.step == 0 && cursor().has(typename Op::Initial{});
  }
  JAXSCAN_INLINE int lines() const { return kAlong ? 1 : size; }
  JAXSCAN_INLINE State* line_states(const void* all) const {
    return static_cast<State*>(const_cast<void*>(all)) + (kAlong ? 0 : begin);
  }

  // A loop along the line works on a copy, which can stay in registers.
  JAXSCAN_INLINE LineTotal<Op> take_total(bool is_set) const {
    LineTotal<Op> copy = line_total ? *line_total : LineTotal<Op>{};
    if (is_set) copy.total = *line_states(run.totals);
    return copy;
  }
  JAXSCAN_INLINE void put_total(const LineTotal<Op>& copy) const {
    if (line_total) *line_total = copy;
    *line_states(run.totals) = copy.total;
  }

  JAXSCAN_INLINE void for_each(auto visit) const {
    Io io = cursor();
    JAXSCAN_UNROLLED
    for (int i = 0; i < size; ++i, io.advance(kAlong)) visit(io, states[i]);
  }

  JAXSCAN_INLINE void load() const {
    for_each([&](Io& io, State& state) { state = op.load(io); });
  }

  // Scans the steps within each vector, doubling the span at each round. A group of vectors goes
  // through the rounds in registers.
  JAXSCAN_INLINE void scan_lanes() const {
    // A costly combine gains nothing by it, and a short batch would pay for a whole group.
    constexpr int kGroup = kUnroll ? kUnroll
                           : kIsCostly<Op>
                               ? 1
                               : max_of<int>(1, min_of<int>(4, 8 * kVectorBytes / sizeof(State)));
    const int rounds = map.rounds;
    const LaneTable* const tables = round_tables<Op>(params, map);
    for (int first = 0; rounds > 0 && first < size; first += kGroup) {
      State group[kGroup];
      repeat<kGroup>([&](int i) { group[i] = states[min_of(first + i, size - 1)]; });
      for (int round = 0; round < rounds; ++round) {
        const auto earlier = Io::table(tables[round]);
        repeat<kGroup>([&](int i) {
          group[i] =
              select(earlier < 0, group[i], op.combine(permute(group[i], earlier), group[i]));
        });
      }
      repeat<kGroup>([&](int i) { states[min_of(first + i, size - 1)] = group[i]; });
    }
  }

  // Joins each vector to the tile's total so far, and updates the total.
  JAXSCAN_INLINE void scan_vectors() const {
    State* totals = line_states(run.totals);
    const auto last = Io::table(map.last);
    int i = 0;
    if (starts_tile() && starts_from_initial()) {
      for (int line = 0; line < lines(); ++line) {
        const Io io = cursor(line);
        totals[line] = op.load_initial(io);
      }
    } else if (starts_tile()) {
      for (; i < lines(); ++i) totals[i] = permute(states[i], last);
    }
    if constexpr (kAlong) {
      LineTotal<Op> line = take_total(true);
      for (; i < size; ++i) {
        // This is taken before the combine, so that the chain of totals has no permutation in it.
        const State vector_total = permute(states[i], last);
        states[i] = op.combine(line.total, states[i]);
        line.add(op, vector_total);
      }
      put_total(line);
    } else {
      JAXSCAN_UNROLLED
      for (; i < size; ++i) {
        states[i] = op.combine(totals[i], states[i]);
        totals[i] = permute(states[i], last);
      }
    }
  }

  // The prefix joins each result separately, never the total. That keeps sums blocked, and gives
  // the same bits whether or not the prefix is known when the tile is scanned.
  JAXSCAN_INLINE void add_prefix() const {
    if (!run.prefix) return;
    const State* prefix = line_states(run.prefix);
#pragma GCC unroll 2
    for (int i = 0; i < size; ++i) states[i] = op.combine(prefix[kAlong ? 0 : i], states[i]);
  }

  JAXSCAN_INLINE u16& get_flags(int i) const { return run.flagged_lanes[kAlong ? 0 : begin + i]; }

  // Each state must be that after its step, with the prefix joined.
  JAXSCAN_INLINE void check_range() const {
    if constexpr (kChecksRange<Op>) {
      auto range_bits = compute_range_bits(op, states[0]);
#pragma GCC unroll 4
      for (int i = 1; i < size; ++i) range_bits = range_bits | compute_range_bits(op, states[i]);
      if (!is_out_of_range(range_bits, Io::table(map.used))) return;
      Io io = cursor();
      for (int i = 0; i < size; ++i, io.advance(kAlong))
        flag_lanes(op, io, states[i], get_flags(i));
    }
  }

  JAXSCAN_INLINE void store_finals() const {
    Io io = cursor(size - lines());
    if (!io.reaches_last() || !params.has_finals) return;
    for (int i = size - lines(); i < size; ++i, io.advance(kAlong)) op.store_final(io, states[i]);
  }

  JAXSCAN_INLINE State* previous_states() const {
    State* previous = line_states(run.previous);
    for (int line = 0; starts_tile() && line < lines(); ++line) {
      const Io io = cursor(line);
      previous[line] = run.prefix              ? line_states(run.prefix)[line]
                       : starts_from_initial() ? op.load_initial(io)
                                               : op.identity(io);
    }
    return previous;
  }

  // Replaces each step's state with the one before it.
  JAXSCAN_INLINE void shift() const {
    State* previous = previous_states();
    const auto earlier = Io::table(map.earlier[0]), last = Io::table(map.last);
    for (int i = 0; i < size; ++i) {
      const State after = states[i];
      states[i] = select(earlier < 0, previous[kAlong ? 0 : i], permute(after, earlier));
      previous[kAlong ? 0 : i] = permute(after, last);
    }
  }

  JAXSCAN_INLINE void store() const {
    for_each([&](Io& io, State& state) { op.store(io, state); });
  }
};

}  // namespace
}  // namespace jaxscan::cpu
