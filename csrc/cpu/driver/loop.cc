#include "cpu/driver/loop.h"

#include <deque>

#include "core/kernels.h"
#include "cpu/driver/pages.h"
#include "cpu/driver/poison.h"
#include "cpu/loop/kernel.h"

namespace jaxscan::cpu {
namespace {

// A worker needs this many operations. Fewer would be over before a sleeping thread has woken.
constexpr i64 kWorkerCost = 100'000;
// With several boxes for each worker, the others can take the share of one that starts late.
constexpr int kBoxesPerWorker = 2;

struct alignas(kLoopAlignment) CacheLine {
  char bytes[kLoopAlignment];
};

// Returns the number of groups in a box of these extents.
i64 count_groups(const LoopCall& call, const i64* extents) {
  i64 groups = ceil_div<i64>(extents[call.axes - 1], call.width);
  for (int axis = 0; axis + 1 < call.axes; ++axis) groups *= extents[axis];
  return groups;
}

// Shortens the boxes along the last axis, until there are enough for these workers.
void split_boxes(LoopCall& call, int workers) {
  const int last = call.axes - 1;
  const i64 others = call.count_boxes() / call.shape.boxes[last];
  const i64 pieces = workers == 1 ? 1 : ceil_div<i64>(kBoxesPerWorker * workers, others);
  const i64 groups = ceil_div<i64>(call.shape.extents[last], call.width);
  i64& extent = call.shape.box_extents[last];
  extent = std::min(extent, ceil_div(groups, pieces) * call.width);
}

}  // namespace

void run_loop(std::string_view name, LoopCall call, const LoopLimits& limits, const Pool& pool) {
  const LoopKernel& kernel = GeneratedKernels<LoopKernel>::all().find(name);
  const double cost =
      double(count_groups(call, call.shape.extents)) * call.shape.length * limits.cost;
  const double wanted = limits.threads ? limits.threads : cost / kWorkerCost;
  int workers = int(std::clamp<double>(wanted, 1, std::clamp(pool.threads, 1, kMaxWorkers)));
  if (limits.splits) split_boxes(call, workers);
  const u32 boxes = call.count_boxes();
  workers = std::min<i64>(workers, boxes);

  std::deque<Pages> pages;
  for (size_t i = 0; i < call.arrays.size(); ++i) {
    if (call.result_bytes[i] >= kLargeArray)
      pages.emplace_back(call.arrays[i], call.result_bytes[i]);
  }
  const i64 groups = count_groups(call, call.shape.box_extents);
  const i64 lines =
      ceil_div<i64>(kernel.worker_bytes + groups * kernel.group_bytes, kLoopAlignment);
  const std::unique_ptr<CacheLine[]> scratch(new CacheLine[lines * workers]);

  std::atomic<u32> next = 0;
  run_workers(pool, workers, [&](int worker) {
    // Each thread that faults on a page clears a copy. For two, that costs less than to clear the
    // pages so early that they leave the cache.
    if (workers > 2) {
      for (Pages& result : pages) result.claim_all();
    }
    for (u32 box = next++; box < boxes; box = next++) {
      poison_buffer(&scratch[lines * worker], lines * sizeof(CacheLine));
      kernel.run_box(call.shape, call.arrays.data(), box, scratch[lines * worker].bytes);
    }
  });
}

}  // namespace jaxscan::cpu
