// Runs a box of a generated loop's problems on one CUDA block.
//
// Before it includes this, the source defines JAXSCAN_THREADS, and the sizes that the host is
// given: JAXSCAN_SHARED_BYTES, and JAXSCAN_BLOCK_BYTES of scratch for each block. It places the
// stage and the lines at JAXSCAN_STAGE_AT and JAXSCAN_LINE_AT, in shared memory followed by the
// scratch. The tape is at the end of the scratch.
#pragma once

#include "core/loop/chunk.h"
#include "cuda/leaf.h"

namespace jaxscan::cuda {

inline constexpr bool kStageIsShared = JAXSCAN_STAGE_AT < JAXSCAN_SHARED_BYTES;

JAXSCAN_DEVICE void sync_block() { JAXSCAN_THREADS == 32 ? sync_warp(~0u) : barrier(); }

template <class Array>
JAXSCAN_DEVICE void store_word(const auto& at, typename Array::Stored* to,
                               typename Array::Word word) {
  // The earlier share was stored by this same thread.
  if (Array::adds(at)) word += *to;
  store_global(reinterpret_cast<char*>(to), typename Array::Stored(word));
}

// Each emitter's header derives a `Worker` from this, as core/loop/chunk.h asks.
struct BlockWorker {
  JAXSCAN_DEVICE void prefetch(auto, i64) const {}

  JAXSCAN_DEVICE void sync() const {
    wait_for_copies();
    sync_block();
  }
};

template <class Loop, class Worker>
struct LoopKernel {
  using Stage = typename Loop::Stage;
  using Tape = typename Loop::Tape;
  static constexpr i64 kEnd = i64(JAXSCAN_SHARED_BYTES) + JAXSCAN_BLOCK_BYTES;
  static constexpr i64 kTapeAt = kEnd - (Loop::kReplays ? Loop::kChunk * sizeof(Tape) : 0);
  static_assert(JAXSCAN_STAGE_AT + sizeof(Stage) <=
                (kStageIsShared ? JAXSCAN_SHARED_BYTES : kTapeAt));

  struct Addresses {
    char* at[Loop::kArrays];
  };

  static JAXSCAN_DEVICE void run(const LoopShape& shape, const Addresses& arrays) {
    char* scratch = shape.scratch + i64(block_index()) * JAXSCAN_BLOCK_BYTES;
    const auto memory = [&](i64 at) {
      return at < JAXSCAN_SHARED_BYTES ? shared_memory() + at
                                       : scratch + (at - JAXSCAN_SHARED_BYTES);
    };
    auto& stage = *reinterpret_cast<Stage*>(memory(JAXSCAN_STAGE_AT));
    LoopPlace<Loop::kAxes, Worker::kProblems> at(shape, arrays.at, block_index());
    JAXSCAN_KEEP_LOOP
    do {
      Worker worker(memory(JAXSCAN_LINE_AT));
      Loop::start(worker.line, thread_index(), at, 0);
      JAXSCAN_KEEP_LOOP
      for (i64 done = 0; done * Loop::kChunk < shape.length; ++done) {
        run_chunk<Loop>(at, worker, done, stage, reinterpret_cast<Tape*>(memory(kTapeAt)));
      }
      Loop::finish(worker.line, thread_index(), at, 0);
    } while (Loop::kSums && at.next());  // Only a sum makes a box of more than one group.
  }
};

}  // namespace jaxscan::cuda

#define JAXSCAN_MEMBER JAXSCAN_DEVICE
#define JAXSCAN_LONG_MEMBER JAXSCAN_DEVICE
#define JAXSCAN_ALIGNED alignas(16)
#define JAXSCAN_EXPORT_LOOP(Loop)                      \
  using Kernel = LoopKernel<Loop, Worker<Loop::Line>>; \
  JAXSCAN_EXPORT_LOOP_KERNEL(jaxscan_kernel, Kernel)
