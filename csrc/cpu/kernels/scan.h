// This is the CPU kernel for scans. It takes one run of vectors, for any operator.
#pragma once

#include "cpu/kernels/squares.h"
#include "cpu/kernels/stream.h"

namespace jaxscan::cpu {
namespace {

template <class Op, bool kAlong>
JAXSCAN_INLINE void scan_batch(const Batch<Op, kAlong>& batch, bool in_squares) {
  constexpr bool kSquares = kAlong && kTransposes<Op>;
  if (batch.run.scans) {
    batch.load();
    if (!in_squares) {
      batch.scan_lanes();
      batch.scan_vectors();
    } else if constexpr (kSquares) {
      Squares(batch).scan();
    }
  }
  if (!batch.run.stores || (kReduces<Op> && !batch.cursor(batch.size - 1).reaches_last())) return;
  if (!in_squares) {
    batch.add_prefix();
  } else if constexpr (kSquares) {
    Squares(batch).add_prefix();
  }
  batch.check_range();
  batch.store_finals();
  if (kReduces<Op>) return;
  if (stores_before<Op>(batch.params.options)) {
    batch.shift();
  } else if (kSquares) {  // The next batch may be in squares, which shift.
    *batch.line_states(batch.run.previous) =
        permute(batch.states[batch.size - 1], Cursor<Op>::table(batch.map.last));
  }
  if constexpr (kSquares && kSumsLogs<Op>) {
    if (in_squares && !batch.params.options.exclusive) return store_peaks(batch);
  }
  batch.store();
}

template <class Op, bool kAlong>
__attribute__((flatten)) void scan_run(const ScanParams& params, const Run& run) {
  using State = StateOf<Op>;
  constexpr int W = Cursor<Op>::W;
  const Op op{params.options};
  State local_states[kBatch<Op>];
  LineTotal<Op> line_total;
  for (int begin = 0; begin < run.count;) {
    const bool ragged = run.ragged_begin <= begin && begin < run.ragged_end;
    const int end = ragged                     ? run.ragged_end
                    : begin < run.ragged_begin ? run.ragged_begin
                                               : run.count;
    State* states = run.kept ? static_cast<State*>(run.kept) + begin : local_states;
    Batch<Op, kAlong> batch{op,    params,      run,   ragged ? params.ragged : params.full,
                            begin, end - begin, states};
    if (kAlong && kAccumulates<Op>) batch.line_total = &line_total;
    if constexpr (kStreams<Op>) {
      if (try_to_stream(batch)) {
        begin = end;
        continue;
      }
    }
    batch.size = min_of(kBatch<Op>, batch.size);
    const bool in_squares =
        kAlong && kTransposes<Op> && params.steps_per_vector == W && batch.size >= W;
    if (in_squares) batch.size -= batch.size % W;
    scan_batch(batch, in_squares);
    begin += batch.size;
  }
}

}  // namespace
}  // namespace jaxscan::cpu
