// Page faults cost more than the scan when a large result is written for the first time.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/base.h"

namespace jaxscan::cpu {

inline constexpr i64 kHugePage = 2 << 20;
// Wherever it starts, an array of this size holds a whole huge page.
inline constexpr i64 kLargeArray = 2 * kHugePage;

// These are the huge pages that lie wholly within a result. All that is done to them is advice to
// the operating system: it changes no byte, and may fail.
class Pages {
 public:
  // Asks for huge pages, which take 512 times fewer faults.
  Pages(void* data, i64 bytes)
      : first_(ceil_div<i64>(reinterpret_cast<std::intptr_t>(data), kHugePage)),
        count_((reinterpret_cast<std::intptr_t>(data) + bytes) / kHugePage - first_) {
#if defined(__linux__)
    if (count_ > 0) madvise(address(0), count_ * kHugePage, MADV_HUGEPAGE);
#endif
  }

  // Threads that fault on one page at once each clear a copy. So threads that write side by side
  // share out the pages first: this maps those not yet claimed, until `lead` pages past `reach`.
  void claim(const char* reach, int lead, bool descending) {
    const i64 page = reinterpret_cast<std::intptr_t>(reach) / kHugePage - first_;
    const i64 wanted = std::min(count_, (descending ? count_ - page : page + 1) + lead);
    for (i64 next = claimed_; next < wanted; next = claimed_) {
      if (!claimed_.compare_exchange_strong(next, next + 1)) continue;
#if defined(__linux__)
      constexpr int kPopulateWrite = 23;  // This is MADV_POPULATE_WRITE, from Linux 5.14.
      madvise(address(descending ? count_ - 1 - next : next), 1, kPopulateWrite);
#endif
    }
  }

  void claim_all() { claim(static_cast<const char*>(address(count_)), 0, false); }

 private:
  void* address(i64 page) const { return reinterpret_cast<void*>((first_ + page) * kHugePage); }

  const i64 first_;
  const i64 count_;
  std::atomic<i64> claimed_ = 0;
};

}  // namespace jaxscan::cpu
