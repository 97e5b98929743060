// Adapts XLA's intra-op thread pool to the CPU driver.
#pragma once

#include "cpu/driver/threads.h"
#include "xla/ffi/api/ffi.h"

namespace jaxscan::ffi {

inline cpu::Pool wrap_pool(xla::ffi::ThreadPool& pool) {
  return {int(pool.num_threads()),
          [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

}  // namespace jaxscan::ffi
