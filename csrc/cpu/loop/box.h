// Runs a box of a generated loop's problems on one CPU thread. The source defines JAXSCAN_WIDTH,
// the problems in a group, before it includes this.
#pragma once

#include "core/loop/chunk.h"
#include "cpu/loop/kernel.h"
#include "cpu/loop/memory.h"

namespace jaxscan::cpu {
namespace {

// A group has as many problems in every instruction set, and so more vectors in a narrow one.
constexpr int kVectors = ceil_div(JAXSCAN_WIDTH, kLanes);
constexpr int kMaxBytesInRegisters = 32 * kVectorBytes;

template <class Loop>
struct Worker {
  typename Loop::Line* lines;
  int lanes;
  // The group that runs next is here, and starts this many steps further on in memory.
  LoopPlace<Loop::kAxes, JAXSCAN_WIDTH> ahead;
  int steps_ahead;

  template <class... Arrays>
  JAXSCAN_INLINE void prefetch(List<Arrays...>, i64 step) const {
    (prefetch_step<Arrays>(ahead, step + steps_ahead), ...);
  }

  JAXSCAN_INLINE void each(auto body) const {
    // The vectors are independent, so the processor overlaps one's step with the next one's.
    int vector = 0;
    JAXSCAN_KEEP_LOOP
    do body(lines[vector], vector);
    while (++vector < kVectors && vector * kLanes < lanes);
  }

  JAXSCAN_INLINE void sync() const {}
};

template <class Loop>
struct alignas(kLoopAlignment) Scratch {
  typename Loop::Stage stage;
  typename Loop::Tape tape[Loop::kReplays ? Loop::kChunk : 1];
};

// All the groups take a chunk before any takes the next, so that arrays are read along their rows.
template <class Loop>
void run_box(const LoopShape& shape, char* const* arrays, u32 box, char* memory) {
  using Line = typename Loop::Line;
  auto& scratch = *reinterpret_cast<Scratch<Loop>*>(memory);
  LoopPlace<Loop::kAxes, JAXSCAN_WIDTH> at(shape, arrays, box);
  const auto for_each_group = [&](auto body) JAXSCAN_INLINE_LAMBDA {
    Worker<Loop> worker{reinterpret_cast<Line*>(&scratch + 1), 0, at, 0};
    do {
      constexpr int kNextChunk = Loop::kReverse == Loop::kBackward ? Loop::kChunk : -Loop::kChunk;
      worker.lanes = at.lanes();
      worker.steps_ahead = worker.ahead.next() ? 0 : kNextChunk;
      body(worker);
      worker.lines += kVectors;
    } while (at.next());
  };

  for_each_group([&](const Worker<Loop>& worker) {
    worker.each([&](Line& line, int vector) { Loop::start(line, vector, at, 0); });
    // An interleaved step takes vectors that have no problem too, so they must hold valid values.
    for (int idle = ceil_div(worker.lanes, kLanes); idle < kVectors; ++idle) {
      worker.lines[idle] = worker.lines[0];
    }
  });
  for (i64 done = 0; done * Loop::kChunk < shape.length; ++done) {
    for_each_group([&](Worker<Loop> worker) JAXSCAN_INLINE_LAMBDA {
      if constexpr (kVectors == 1 && sizeof(Line) <= kMaxBytesInRegisters) {
        Line in_registers = *worker.lines, *stored = worker.lines;
        worker.lines = &in_registers;
        run_chunk<Loop>(at, worker, done, scratch.stage, scratch.tape);
        *stored = in_registers;
      } else {
        run_chunk<Loop>(at, worker, done, scratch.stage, scratch.tape);
      }
    });
  }
  for_each_group([&](const Worker<Loop>& worker) {
    worker.each([&](Line& line, int vector) { Loop::finish(line, vector, at, 0); });
  });
}

}  // namespace
}  // namespace jaxscan::cpu

#if !defined(JAXSCAN_RUN_BOX)
#define JAXSCAN_RUN_BOX run_box
#endif
#define JAXSCAN_MEMBER JAXSCAN_INLINE
#define JAXSCAN_LONG_MEMBER JAXSCAN_OUTLINE
#define JAXSCAN_ALIGNED alignas(kLoopAlignment)
#define JAXSCAN_EXPORT_LOOP(Loop)                                                     \
  extern "C" __attribute__((visibility("default"))) const LoopKernel jaxscan_loop = { \
      sizeof(Scratch<Loop>), kVectors * sizeof(Loop::Line), JAXSCAN_RUN_BOX<Loop>};
