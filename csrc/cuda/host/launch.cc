#include "cuda/host/launch.h"

#include <cstdint>

namespace jaxscan::cuda {
namespace {

void check_scratch(std::span<char> scratch, i64 needed) {
  if (std::ssize(scratch) < needed) {
    throw std::invalid_argument("scratch has " + std::to_string(scratch.size()) +
                                " bytes, but needs " + std::to_string(needed));
  }
}

void run_plan(LaunchPlan& plan, Function function, bool reduces, std::span<char> scratch,
              Stream stream) {
  check_scratch(scratch, plan.scratch_bytes);
  Grid& grid = plan.grid;

  // The launch copies the parameters before it returns, so `grid` may change for the next.
  const auto launch = [&](Phase phase, u32 blocks_per_group) {
    grid.phase = phase;
    const u32 blocks = grid.line_groups * blocks_per_group;
    void* parameters[] = {&grid, plan.buffers.data()};
    check(driver().cuLaunchKernel(function, blocks, 1, 1, grid.threads, 1, 1, plan.shared_bytes,
                                  stream, parameters, nullptr));
  };
  if (plan.strategy == Strategy::kSerial) return launch(Phase::kSerial, 1);

  if (reinterpret_cast<std::uintptr_t>(scratch.data()) % sizeof(u64) != 0) {
    throw std::invalid_argument("scratch is not aligned to 8 bytes");
  }
  grid.ticket = reinterpret_cast<u32*>(scratch.data());
  grid.words = reinterpret_cast<u64*>(scratch.data() + kTicketBytes + plan.flag_bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(scratch.data());
  if (plan.strategy == Strategy::kChained) {
    check(driver().cuMemsetD8Async(address, 0, plan.scratch_bytes, stream));
    launch(Phase::kChained, grid.tiles);
  } else {
    if (plan.flag_bytes) {
      check(driver().cuMemsetD8Async(address + kTicketBytes, 0, plan.flag_bytes, stream));
    }
    // No tile needs the last one's total.
    const u32 last = grid.tiles - 1;
    launch(Phase::kReduce, last);
    for (grid.level = 0; grid.level + 1 < grid.levels; ++grid.level) {
      launch(Phase::kGather, u32(grid.tree.node(last, grid.level + 1)));
    }
    grid.first_tile = reduces ? last : 0;
    launch(Phase::kFinish, grid.tiles - grid.first_tile);
  }
  if (plan.flag_bytes) launch(Phase::kRescan, 1);
}

}  // namespace

Family scan(const Kernel& kernel, const View& view, const Options& options,
            const Schedule& schedule, std::span<char> scratch, Stream stream) {
  LaunchPlan plan = make_plan(kernel, view, options, schedule);
  const ContextScope context(stream);
  Function function = kernel.library->find(context, plan.instance);
  if (!function) {
    function = kernel.library->function(context);
    plan = plan_general(kernel, view, {});
  }
  plan.grid.options = options;
  run_plan(plan, function, kernel.signature.reduces, scratch, stream);
  return plan.family;
}

void run_loop(const Kernel& kernel, LoopCall call, int shared_bytes, i64 block_bytes,
              std::span<char> scratch, Stream stream) {
  const u32 blocks = call.count_boxes();
  check_scratch(scratch, blocks * block_bytes);
  call.shape.scratch = scratch.data();
  const ContextScope context(stream);
  void* parameters[] = {&call.shape, call.arrays.data()};
  check(driver().cuLaunchKernel(kernel.library->function(context), blocks, 1, 1, call.width, 1, 1,
                                shared_bytes, stream, parameters, nullptr));
}

}  // namespace jaxscan::cuda
