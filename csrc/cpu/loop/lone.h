// Runs the backward pass of a loop that has one problem, and so would leave the lanes idle.
//
// Each chunk has a checkpoint, so chunks can be replayed independently: here each lane takes one.
// The tape has a word for each lane, and gets every value that does not depend on the cotangents
// that are carried. Only the rest of the backward steps then runs in order, as scalar code.
//
// The functions of `Loop` differ from those in core/loop/chunk.h. Their `v` is the lane of a chunk,
// `restore` puts the checkpoint on the stage, and `replay` only copies a step's inputs to the tape.
// `replay_lanes` then takes that step in every lane. It is a loop over scalar statements, so it has
// the bits of scalar code. The compiler vectorises it, unless a statement calls a function. There
// is nothing to `save`, for a backward pass makes no checkpoints.
#pragma once

#define JAXSCAN_RUN_BOX run_lone_problem
#include "cpu/loop/across.h"

#if defined(__clang__)
#define JAXSCAN_INDEPENDENT_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define JAXSCAN_INDEPENDENT_LANES _Pragma("omp simd")
#endif

namespace jaxscan::cpu {
namespace {

// This takes the steps of the chunk in one lane.
template <class Loop>
struct LaneWorker {
  typename Loop::Line& line;
  int lane;

  JAXSCAN_INLINE void prefetch(auto, i64) const {}
  JAXSCAN_INLINE void each(auto body) const { body(line, lane); }
  JAXSCAN_INLINE void sync() const {}
};

template <class Loop>
void run_lone_problem(const LoopShape& shape, char* const* arrays, u32 box, char* memory) {
  using Line = typename Loop::Line;
  constexpr int kChunksAtOnce = Loop::kChunksAtOnce;
  // A lane with no chunk, or with a short one, may be replayed too, and must find numbers to work
  // on.
  __builtin_memset(memory, 0, sizeof(Scratch<Loop>));
  auto& scratch = *reinterpret_cast<Scratch<Loop>*>(memory);
  Line& stored = *reinterpret_cast<Line*>(&scratch + 1);
  const LoopPlace<Loop::kAxes, 1> at(shape, arrays, box);

  Loop::start(stored, 0, at, 0);
  for (i64 end = ceil_div<i64>(shape.length, Loop::kChunk); end > 0; end -= kChunksAtOnce) {
    const int lanes = int(min_of<i64>(end, kChunksAtOnce));
    for (LaneWorker<Loop> worker{stored, 0}; worker.lane < lanes; ++worker.lane) {
      const i64 chunk = end - 1 - worker.lane;
      Loop::restore(stored, worker.lane, at, chunk, scratch.stage);
      sweep<Loop, true>(at, worker, chunk, scratch.stage, scratch.tape);
    }
    for (auto& tape : scratch.tape) Loop::replay_lanes(stored, lanes, scratch.stage, &tape);

    Line in_registers = stored;
    for (LaneWorker<Loop> worker{in_registers, 0}; worker.lane < lanes; ++worker.lane) {
      sweep<Loop, false>(at, worker, end - 1 - worker.lane, scratch.stage, scratch.tape);
    }
    stored = in_registers;
  }
  Loop::finish(stored, 0, at, 0);
}

}  // namespace
}  // namespace jaxscan::cpu
