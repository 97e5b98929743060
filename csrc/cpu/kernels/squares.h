// Scans a batch in under half the combines, for a costly operator whose vectors are W steps of a
// line.
//
// Each square of W vectors is transposed, so that a vector's steps lie in one lane. Only a square's
// last row, which then holds the vectors' totals, has to be scanned across its lanes.
#pragma once

#include "cpu/kernels/batch.h"
#include "cpu/kernels/log_columns.h"

namespace jaxscan::cpu {
namespace {

// With kNested, the batch is made of the last rows of another batch's squares.
template <class Op, bool kNested = false>
struct Squares {
  using State = StateOf<Op>;
  using Io = Cursor<Op>;
  static constexpr int W = Io::W;
  static constexpr bool kWeighs = kSumsLogs<Op> && !kNested;
  // LogColumns makes the columns so cheap that the last rows are much of the work, so they are
  // scanned in squares too.
  static constexpr bool kNests = kWeighs && W > 2 && (W * W <= kBatch<Op>);

  const Batch<Op, true>& batch;
  State* const states = batch.states;
  const int count = batch.size / W;
  State last_rows[kBatch<Op> / W];

  JAXSCAN_INLINE explicit Squares(const Batch<Op, true>& batch) : batch(batch) {}

  // This replaces `scan_lanes` and `scan_vectors`. It leaves the squares transposed.
  JAXSCAN_INLINE void scan() {
    if constexpr (kWeighs) {
      transpose_all(kVectorBytes);  // The second leaves are all 0.
      Io ahead = batch.cursor(batch.size);
      for (State* square = states; square < states + count * W; square += W) {
        square[W - 1] =
            batch.op.combine(LogColumns<Op>{batch.op, square}.weigh(ahead), square[W - 1]);
      }
    } else {
      transpose_all();
      for (int row = 1; row < W; ++row) {
        for (int i = row; i < count * W; i += W)
          states[i] = batch.op.combine(states[i - 1], states[i]);
      }
    }
    const auto last = take_last_rows();
    if (!nests()) {
      last.scan_lanes();
      last.scan_vectors();
    } else if constexpr (kNests) {
      Squares<Op, true>(last).scan();
    }
    put_last_rows();
  }

  JAXSCAN_INLINE void add_prefix() {
    const auto last = take_last_rows();
    if (!nests()) {
      last.add_prefix();
    } else if constexpr (kNests) {
      Squares<Op, true>(last).add_prefix();
    }
    put_last_rows();
    // The batch may have to shift too, from the same state.
    const State previous = *batch.previous_states();
    last.shift();
    *batch.previous_states() = previous;

    for (int square = 0; square < count; ++square) {
      if constexpr (kWeighs) {
        LogColumns<Op>{batch.op, states + square * W}.scan_from(last_rows[square]);
      } else {
        join(square);
      }
    }
    transpose_all(kWeighs ? kVectorBytes : sizeof(State));
  }

 private:
  JAXSCAN_INLINE bool nests() const { return kNests && count % W == 0; }

  // Joins a square's columns to what comes before them, which is in `last_rows`.
  JAXSCAN_INLINE void join(int square) const {
    // Nothing comes before a line's first vector, which keeps the states that it has.
    const bool starts_line =
        square == 0 && batch.starts_tile() && !batch.run.prefix && !batch.starts_from_initial();
    const auto is_first = Io::table(batch.map.earlier[0]) < 0;
    const State before = last_rows[square];
    for (State* row = states + square * W; row < states + square * W + W - 1; ++row) {
      State joined = batch.op.combine(before, *row);
      if (starts_line) [[unlikely]]
        joined = select(is_first, *row, joined);
      *row = joined;
    }
  }

  JAXSCAN_INLINE Batch<Op, true> take_last_rows() {
    for (int i = 0; i < count; ++i) last_rows[i] = states[(i + 1) * W - 1];
    return {batch.op, batch.params, batch.run, batch.map, batch.begin, count, last_rows};
  }

  JAXSCAN_INLINE void put_last_rows() const {
    for (int i = 0; i < count; ++i) states[(i + 1) * W - 1] = last_rows[i];
  }

  // Transposes one leaf at a time, so that a square fits in the registers.
  JAXSCAN_INLINE void transpose_all(u32 bytes = sizeof(State)) const {
    const int flip = batch.params.options.reverse ? W - 1 : 0;
    for (State* square = states; square < states + count * W; square += W) {
      if constexpr (kMixesWidths<Op>) {
        transpose_rows<State>(square, 0, flip);
      } else {
        for (u32 leaf = 0; leaf < bytes; leaf += kVectorBytes) {
          transpose_rows<Pack<typename Op::Widest, W>>(square, leaf, flip);
        }
      }
    }
  }

  template <class Part>
  static JAXSCAN_INLINE void transpose_rows(State* square, u32 offset, int flip) {
    Part rows[W];
    const auto at = [&](int row) {
      return reinterpret_cast<char*>(square + (row ^ flip)) + offset;
    };
    repeat<W>(
        [&](int row) { __builtin_memcpy(static_cast<void*>(&rows[row]), at(row), sizeof(Part)); });
    transpose(rows);
    repeat<W>([&](int row) { __builtin_memcpy(at(row), &rows[row], sizeof(Part)); });
  }
};

}  // namespace
}  // namespace jaxscan::cpu
