// Runs one chunk of a loop's steps for one group of problems. The CPU and CUDA share this.
//
// The steps are taken a *tile* at a time. A tile's inputs are first copied to the *stage*, where
// they lie lane by lane whatever their layout in memory, and its outputs are copied from there. So
// the step function knows nothing of strides, and memory is read in long runs.
//
// A backward pass has only a checkpoint of the forward carries for each chunk. It first *replays*
// the chunk's steps from that, and leaves what their derivatives need on the *tape*. Then it runs
// its own steps in the opposite order.
//
// jaxscan/_compiler/loop/emit.py writes the class `Loop`. Its `Line` is all that a vector of
// problems keeps from step to step. Each of these functions takes a line:
//
//   start, finish   load the parameters and the first carries, and store the last carries
//   save, restore   store and load a checkpoint
//   replay, step    take one step, on the stage
//
// Its `stage_replay`, `stage_inputs` and `unstage_outputs` copy a tile to and from the stage.
#pragma once

#include "core/loop/shape.h"

// A step is long, so it must have one copy. It must be inlined, for the line to be in registers.
#define JAXSCAN_INLINE_LAMBDA __attribute__((always_inline))
#if defined(__CUDACC__)
#define JAXSCAN_KEEP_LOOP _Pragma("unroll 1")
#else
#define JAXSCAN_KEEP_LOOP _Pragma("GCC unroll 1")
#endif

namespace jaxscan {

// Takes a chunk's steps: those of its replay, or else the loop's own.
//
// `worker.each(body)` calls `body(line, vector)` for the group's vectors that this thread has, and
// `worker.sync()` makes what they have put on the stage visible to the others.
// `worker.prefetch(arrays, step)` is called at each step, so that it can fetch ahead bit by bit.
template <class Loop, bool kReplay>
JAXSCAN_INLINE void sweep(const auto& at, auto& worker, i64 chunk, typename Loop::Stage& stage,
                          typename Loop::Tape* tape) {
  constexpr int kChunk = Loop::kChunk, kTile = Loop::kTile;
  constexpr bool kDescends = Loop::kBackward && !kReplay;
  const i64 length = at.shape.length;
  const int steps = int(min_of<i64>(kChunk, length - chunk * kChunk));
  const int tiles = kChunk == kTile ? 1 : ceil_div(steps, kTile);
  JAXSCAN_KEEP_LOOP
  for (int tile = 0; tile < tiles; ++tile) {
    // This many of the chunk's steps come before the tile's in the forward direction.
    const int before = (kDescends ? tiles - 1 - tile : tile) * kTile;
    const int count = min_of(kTile, steps - before);
    const i64 start = chunk * kChunk + before;
    // The tile's steps begin at this one in memory.
    const i64 first = Loop::kReverse ? length - start - count : start;
    if constexpr (kReplay) {
      Loop::stage_replay(at, first, count, stage);
    } else {
      Loop::stage_inputs(at, first, count, stage);
    }
    worker.sync();
    JAXSCAN_KEEP_LOOP
    for (int i = 0; i < count; ++i) {
      const int step = kDescends ? count - 1 - i : i;
      const int row = Loop::kReverse ? count - 1 - step : step;
      if constexpr (!kReplay) worker.prefetch(typename Loop::Staged{}, first + row);
      worker.each([&](auto& line, int vector) JAXSCAN_INLINE_LAMBDA {
        if constexpr (kReplay) {
          Loop::replay(line, vector, stage, row, tape + before + step);
        } else {
          Loop::step(line, vector, stage, row, Loop::kReplays ? tape + before + step : tape);
        }
      });
    }
    worker.sync();
    if constexpr (!kReplay) Loop::unstage_outputs(at, first, count, stage);
  }
}

template <class Loop>
JAXSCAN_INLINE void run_chunk(const auto& at, auto& worker, i64 chunks_done,
                              typename Loop::Stage& stage, typename Loop::Tape* tape) {
  const i64 chunks = ceil_div<i64>(at.shape.length, Loop::kChunk);
  const i64 chunk = Loop::kBackward ? chunks - 1 - chunks_done : chunks_done;
  if constexpr (Loop::kReplays) {
    worker.each([&](auto& line, int vector)
                    JAXSCAN_INLINE_LAMBDA { Loop::restore(line, vector, at, chunk); });
    sweep<Loop, true>(at, worker, chunk, stage, tape);
  }
  worker.each([&](auto& line, int vector)
                  JAXSCAN_INLINE_LAMBDA { Loop::save(line, vector, at, chunk); });
  sweep<Loop, false>(at, worker, chunk, stage, tape);
}

}  // namespace jaxscan
