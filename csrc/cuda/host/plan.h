// Cuts a view into tiles and chooses a strategy. It looks at shapes and types alone, never at the
// device, so the same call gives the same bits on every GPU.
#pragma once

#include <string>
#include <vector>

#include "core/schedule.h"
#include "core/view.h"
#include "cuda/host/registry.h"
#include "cuda/parameters.h"

namespace jaxscan::cuda {

inline constexpr int kMaxSharedBytes = 48 << 10;  // More needs an opt-in on each device.
inline constexpr i64 kMaxBlocks = 0x7fffffff;
inline constexpr int kSectorBytes = 32;
// Within a thread's run, rounding error grows with the number of steps.
inline constexpr int kMaxRun = 129;

inline i64 round_up(i64 value, i64 multiple) { return ceil_div(value, multiple) * multiple; }

// Returns the size of the widest access that `bytes` is a multiple of.
inline int widest_word(u64 bytes) { return int((bytes | 16) & -(bytes | 16)); }

inline bool fills_warps(int threads) {
  return threads > 0 && threads <= kMaxThreads && threads % kWarp == 0;
}

// Returns whether the threads of a warp take different lines, or share out the steps of some.
inline Lanes lanes_of(const Grid& grid) {
  const bool whole_lines = grid.tile_steps == grid.length && grid.run % grid.tile_steps == 0;
  return grid.thread_columns >= kWarp || whole_lines ? Lanes::kLines : Lanes::kSteps;
}

struct LaunchPlan {
  Strategy strategy;
  Family family = Family::kGeneral;
  Grid grid;  // The launch still has to set the options, the phase and the pointers into scratch.
  std::vector<Buffer> buffers;
  int shared_bytes;
  i64 scratch_bytes;
  i64 flag_bytes;       // The range flags take this much of scratch (grid/range_flags.h).
  int resident_blocks;  // The plan counts on this many blocks in a multiprocessor of an H100.
  // These macros make kernels/export.h compile the instance of a family that the plan is for. They
  // also name it in the kernel's library. The general kernel has none.
  std::string instance;
  std::string refusal;  // This says why the schedule's family cannot take the call, or is empty.
};

// Plans for a family if the schedule names one that fits, or if it sets nothing and one suits the
// view. Otherwise it plans for the general kernel. Throws std::invalid_argument if CUDA's limits
// leave no plan.
LaunchPlan make_plan(const Kernel& kernel, const View& view, const Options& options,
                     const Schedule& schedule);

// These are the two halves of `make_plan`. If the first finds no family, it sets only `refusal`.
LaunchPlan plan_family(const Kernel& kernel, const View& view, const Options& options,
                       const Schedule& schedule);
LaunchPlan plan_general(const Kernel& kernel, const View& view, const Schedule& schedule);

// Starts a plan with the view's extents and each array's strides. It brings the dimensions of a
// reduction together in `view`.
LaunchPlan describe_view(const Kernel& kernel, View& view);

// Sets a plan's tree and its scratch, once its tiles are cut.
void plan_tree(const Kernel& kernel, int radix_bits, LaunchPlan& plan);

// Returns whether a slot's strides over dimensions [first, end) are those of a row-major array
// whose innermost stride there is `stride`.
bool is_even(const View& view, int slot, int first, int end, i64 stride);

// Says how a schedule would run, or why it is illegal.
PlanSummary summarise(const Kernel& kernel, const View& view, const Options& options,
                      const Schedule& schedule);

}  // namespace jaxscan::cuda
