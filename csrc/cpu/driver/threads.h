// Runs a function on several threads of a pool that may be busy, or be the caller's own.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "core/base.h"

namespace jaxscan::cpu {

inline constexpr int kMaxWorkers = 64;
// A worker needs this many vectors. Fewer would be done before a sleeping thread has woken.
inline constexpr i64 kWorkerVectors = 4096;

struct Pool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

// This spins, so it is only for a condition that a running thread is about to make true.
inline void wait_until(auto condition) {
  for (int spins = 0; !condition(); ++spins) {
    if (spins > 1000) std::this_thread::yield();
  }
}

// Calls `work(0)` here, and `work(1)`, `work(2)` ... on helpers that start before that returns.
// So `work` must draw its tasks from a shared counter until none are left. A helper that has not
// started is never waited for: it may be queued behind this very call.
inline void run_workers(const Pool& pool, int workers, const auto& work) {
  if (workers <= 1) return work(0);
  constexpr int kClosed = 1 << 30;
  const auto running = std::make_shared<std::atomic<int>>(0);
  struct Closer {
    std::atomic<int>& running;
    ~Closer() {
      running += kClosed;
      wait_until([&] { return running == kClosed; });
    }
  } closer{*running};
  for (int worker = 1; worker < workers; ++worker) {
    pool.schedule([running, worker, &work] {
      int count = *running;
      do {
        if (count >= kClosed) return;
      } while (!running->compare_exchange_weak(count, count + 1));
      work(worker);
      --*running;
    });
  }
  work(0);
}

}  // namespace jaxscan::cpu
