// Scans a batch of plain operands with each vector in registers from its load to its store. That
// takes a third of the instructions of the passes in batch.h. The arithmetic and its order are the
// same.
#pragma once

#include "cpu/kernels/batch.h"

namespace jaxscan::cpu {
namespace {

// Streaming lengthens the build, so only the operators that gain most have it.
template <class Op>
constexpr bool kStreams = !kIsSegmented<Op> && !kIsCostly<Op> && !kTransposes<Op> &&
                          !kHasSlowEnds<Op> && sizeof(StateOf<Op>) <= 4 * kVectorBytes;

// A generated operator's operands have no types to check, so it streams broadcast ones too.
template <class Op, DType kFloats, bool kFull>
using StreamCursor =
    Cursor<Op, kIsGenerated<Op> ? DType::kAbsent : kFloats, kFull && !kIsGenerated<Op>>;

// `stream_row` takes this many vectors at once. To save build time, it is left out where this is 0.
template <class Op>
constexpr int kRowGroup =
    Op::kStoresBefore || kIsComplex<StateOf<Op>> || sizeof(StateOf<Op>) > 2 * kVectorBytes ? 0
    : kUnroll ? kUnroll
              : 4 * kVectorBytes / sizeof(StateOf<Op>);

// Checks the states of some consecutive vectors, of which the first is vector `index` of the batch
// and is at `io`.
template <class Op, bool kAlong, int kCount>
JAXSCAN_INLINE void check_range(const Batch<Op, kAlong>& batch, const auto& used_lanes, auto io,
                                int index, const StateOf<Op> (&states)[kCount]) {
  if constexpr (kChecksRange<Op>) {
    auto range_bits = compute_range_bits(batch.op, states[0]);
    repeat<kCount - 1>(
        [&](int i) { range_bits = range_bits | compute_range_bits(batch.op, states[i + 1]); });
    if (is_out_of_range(range_bits, used_lanes)) [[unlikely]] {
      repeat<kCount>([&](int i) {
        flag_lanes(batch.op, io, states[i], batch.get_flags(index + i));
        io.advance(kAlong);
      });
    }
  }
}

// Scans the whole groups of a batch whose vectors are W consecutive steps. Returns the number of
// vectors in those groups.
template <bool kReverse, DType kFloats, class Op>
JAXSCAN_INLINE int stream_row(const Batch<Op, true>& batch) {
  using State = StateOf<Op>;
  constexpr int W = Cursor<Op>::W, kGroup = kRowGroup<Op>;
  const Op& op = batch.op;
  const Run& run = batch.run;
  StreamCursor<Op, kFloats, true> io(batch.params, batch.map, run, batch.begin,
                                     run.step + batch.begin);
  const int count = batch.size - batch.size % kGroup;
  const bool stores = run.stores, has_prefix = run.prefix;
  const State prefix = has_prefix ? *batch.line_states(run.prefix) : State{};
  bool joins = !batch.starts_tile();
  LineTotal<Op> line = batch.take_total(joins);

  for (State *kept = batch.states, *end = kept + count; kept != end; kept += kGroup) {
    State group[kGroup];
    auto reader = io;
    repeat<kGroup>([&](int i) {
      group[i] = op.load(reader);
      reader.advance(1);
    });
    scan_consecutive<W, kReverse>(op, group);
    repeat<kGroup>([&](int i) {
      const State vector_total = rearrange<one_lane<kReverse ? 0 : W - 1>>(group[i]);
      if (i > 0 || joins) [[likely]] {
        group[i] = op.combine(line.total, group[i]);
        line.add(op, vector_total);
      } else {
        line.total = vector_total;
      }
    });
    joins = true;
    if (stores) [[likely]] {
      if (has_prefix) repeat<kGroup>([&](int i) { group[i] = op.combine(prefix, group[i]); });
      check_range(batch, Pack<i32, W>(-1), io, 0, group);
      repeat<kGroup>([&](int i) {
        op.store(io, group[i]);
        io.advance(1);
      });
    } else {
      repeat<kGroup>([&](int i) {
        kept[i] = group[i];
        io.advance(1);
      });
    }
  }
  if (joins) batch.put_total(line);
  return count;
}

template <DType kFloats, class Op, bool kAlong>
JAXSCAN_INLINE void stream(Batch<Op, kAlong> batch) {
  if constexpr (kAlong && kRowGroup<Op> > 0) {
    if (batch.run.scans && is_consecutive<Op>(batch.params, batch.map)) {
      const int done = batch.params.options.reverse ? stream_row<true, kFloats>(batch)
                                                    : stream_row<false, kFloats>(batch);
      if (done == batch.size) return;
      batch.begin += done;
      batch.size -= done;
      batch.states += done;
    }
  }
  using State = StateOf<Op>;
  using Io = Cursor<Op>;
  const Op& op = batch.op;
  const Run& run = batch.run;
  const LaneMap& map = batch.map;
  constexpr int kRounds = __builtin_ctz(Io::W);
  StreamCursor<Op, kFloats, false> io(batch.params, map, run, batch.begin,
                                      run.step + (kAlong ? batch.begin : 0));
  Pack<i32, Io::W> earlier[kRounds], last = Io::table(map.last), used_lanes = Io::table(map.used);
  const LaneTable* const tables = round_tables<Op>(batch.params, map);
  repeat<kRounds>([&](int round) { earlier[round] = Io::table(tables[round]); });
  const int rounds = map.rounds, count = batch.size;
  // A ragged vector of one step has no rounds, but still hands its total to a full vector's steps.
  const bool spreads = batch.params.full.rounds > 0;
  const bool scans = run.scans, stores = run.stores;
  State* const kept = batch.states;
  State* const totals = scans ? batch.line_states(run.totals) : nullptr;
  State* const previous = stores && Op::kStoresBefore ? batch.previous_states() : nullptr;
  const State* const prefix = run.prefix ? batch.line_states(run.prefix) : nullptr;
  bool joins = !batch.starts_tile();
  LineTotal<Op> line = batch.take_total(kAlong && scans && joins);

  const auto joined = [&](State state, int round) __attribute__((always_inline)) {
    const auto from = earlier[round];
    return select(from < 0, state, op.combine(permute(state, from), state));
  };
  const auto store = [&](const auto& at, State state, int i) __attribute__((always_inline)) {
    if (prefix) state = op.combine(prefix[i], state);
    const State checked[] = {state};
    check_range(batch, used_lanes, at, i, checked);
    if constexpr (Op::kStoresBefore) {
      const State before = previous[i];
      previous[i] = spreads ? permute(state, last) : state;
      const auto from = Io::table(map.earlier[0]);
      state = rounds > 0 ? select(from < 0, before, permute(state, from)) : before;
    }
    op.store(at, state);
  };
  if (!scans) {
    JAXSCAN_UNROLLED
    for (int i = 0; i < count; ++i, io.advance(kAlong)) store(io, kept[i], kAlong ? 0 : i);
    return;
  }

  int done = 0;
  // Rows of a few vectors come here. Shuffles that are known at compile time are faster than
  // tables.
  if constexpr (!kAlong && kRowGroup<Op> > 0) {
    const auto scan_rows = [&]<bool kReverse>() __attribute__((always_inline)) {
      StreamCursor<Op, kFloats, true> full(batch.params, map, run, batch.begin, run.step);
      for (int i = 0; i < count; ++i, full.advance(0)) {
        State state[] = {op.load(full)};
        scan_consecutive<Io::W, kReverse>(op, state);
        if (joins) *state = op.combine(totals[i], *state);
        totals[i] = rearrange<one_lane<kReverse ? 0 : Io::W - 1>>(*state);
        store(full, *state, i);
      }
    };
    if (stores && is_consecutive<Op>(batch.params, map)) {
      return batch.params.options.reverse ? scan_rows.template operator()<true>()
                                          : scan_rows.template operator()<false>();
    }
    // A row that fills most of one vector has no total to keep, and a long chain of rounds. So
    // several take turns, as in `scan_consecutive`.
    constexpr int kGroup = kIsGenerated<Op> ? 0 : kRowGroup<Op>;
    if constexpr (kGroup > 0) {
      const bool is_whole_row = stores && batch.params.steps == 1 && rounds == kRounds;
      for (; is_whole_row && done + kGroup <= count; done += kGroup) {
        State group[kGroup];
        auto reader = io;
        repeat<kGroup>([&](int i) {
          group[i] = op.load(reader);
          reader.advance(0);
        });
        repeat<kRounds>(
            [&](int round) { repeat<kGroup>([&](int i) { group[i] = joined(group[i], round); }); });
        check_range(batch, used_lanes, io, done, group);
        repeat<kGroup>([&](int i) {
          op.store(io, group[i]);
          io.advance(0);
        });
      }
    }
  }

  JAXSCAN_UNROLLED
  for (int i = done; i < count; ++i, io.advance(kAlong)) {
    State state = op.load(io);
    if (rounds > 0) {
      repeat<kRounds>([&](int round) {
        if (round < rounds) state = joined(state, round);
      });
    }
    if (kAlong) {
      const State vector_total = spreads ? permute(state, last) : state;
      if (joins) {
        state = op.combine(line.total, state);
        line.add(op, vector_total);
      } else {
        line.total = vector_total;
      }
      joins = true;
    } else {
      if (joins) state = op.combine(totals[i], state);
      totals[i] = spreads ? permute(state, last) : state;
    }
    if (stores) {
      store(io, state, kAlong ? 0 : i);
    } else {
      kept[i] = state;
    }
  }
  if (kAlong) batch.put_total(line);
}

// Returns whether it has scanned the batch.
template <class Op, bool kAlong>
JAXSCAN_INLINE bool try_to_stream(const Batch<Op, kAlong>& batch) {
  if (stores_before<Op>(batch.params.options) != Op::kStoresBefore ||
      (batch.starts_tile() && batch.starts_from_initial()) ||
      (batch.params.has_finals && batch.cursor(batch.size - 1).reaches_last())) {
    return false;
  }
  if (kIsGenerated<Op> || batch.map.plain == DType::kF32) {
    stream<DType::kF32>(batch);
    return true;
  }
  // Sums and recurrences are what models run in bfloat16.
  if constexpr (kAccumulates<Op> && kSame<typename Op::Initial::Type, float>) {
    if (batch.map.plain == DType::kBF16) {
      stream<DType::kBF16>(batch);
      return true;
    }
  }
  return false;
}

}  // namespace
}  // namespace jaxscan::cpu
