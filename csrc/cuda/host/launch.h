// Enqueues a scan. It uses only the given stream and buffers, and never allocates on the device or
// waits for it, so a stream capture can record it.
#pragma once

#include <span>

#include "core/loop/call.h"
#include "cuda/host/plan.h"

namespace jaxscan::cuda {

// The kernel must be loaded in the stream's context. If the plan's instance is not, the general
// kernel runs in its place. `scratch` may be dirty. Returns the family that ran. Throws
// std::invalid_argument or, if CUDA refuses, std::runtime_error.
Family scan(const Kernel& kernel, const View& view, const Options& options,
            const Schedule& schedule, std::span<char> scratch, Stream stream);

// Launches a block for each box. Each needs `block_bytes` of the scratch.
void run_loop(const Kernel& kernel, LoopCall call, int shared_bytes, i64 block_bytes,
              std::span<char> scratch, Stream stream);

}  // namespace jaxscan::cuda
