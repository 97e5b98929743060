// Compares the planner's answer with the schedule that was asked for.
#include <algorithm>

#include "cuda/host/plan.h"

namespace jaxscan::cuda {
namespace {

// Returns the elements in one access to the narrowest array that moves in words of 16 bytes.
int vector_of(const LaunchPlan& plan) {
  int vector = 1;
  for (const Buffer& buffer : std::span(plan.buffers).subspan(Resets::kSlot + 1)) {
    if (buffer.copy == Copy::kContiguous || buffer.copy == Copy::kWords ||
        buffer.copy == Copy::kGatherWords) {
      vector = std::max(vector, ceil_div(16, buffer.element_bytes));
    }
  }
  return vector;
}

// Returns why the schedule that was `wanted` is illegal, or nothing if it is legal.
std::string validate_schedule(const Schedule& wanted, const Grid& grid, int vector) {
  const bool lanes_differ = wanted.lanes != Lanes::kAny && wanted.lanes != lanes_of(grid);
  const bool is_crowded = !wanted.threads && lanes_differ && grid.threads < 2 * kWarp;
  if (wanted.threads && !fills_warps(wanted.threads)) {
    return "threads must be a multiple of 32, up to 256";
  }
  if (wanted.tile && (std::min<i64>(wanted.tile, grid.length) != grid.tile_steps || is_crowded)) {
    return "such a tile does not fit in 48 KiB of shared memory";
  }
  if (wanted.threads && wanted.threads != grid.threads) {
    return "with so many threads, a tile does not fit in 48 KiB of shared memory";
  }
  if (wanted.vector && wanted.vector != vector) {
    return vector == 1 ? "vector must be 1, as rows are not whole words of 16 bytes"
                       : "vector must be 1, or " + std::to_string(vector) + " for 16 bytes";
  }
  if (!lanes_differ || grid.length == 1) return "";
  if (wanted.lanes == Lanes::kSteps) {
    return "lanes cannot take steps, as lines are too short to share among threads";
  }
  return "lanes can take lines only if 32 lie side by side and there are 64 threads, or if "
         "they have at most " +
         std::to_string(kMaxRun) + " steps, all in one tile";
}

// Returns the schedule as a family runs it.
Schedule family_schedule(const LaunchPlan& plan) {
  int vector = 1;
  for (const Buffer& buffer : std::span(plan.buffers).subspan(Resets::kSlot + 1)) {
    if (buffer.word_bytes > 0) vector = std::max(vector, buffer.word_bytes / buffer.element_bytes);
  }
  const Lanes lanes = plan.family == Family::kPanels ? Lanes::kLines : Lanes::kSteps;
  return {plan.strategy, plan.grid.tile_steps, lanes, plan.grid.threads, vector, plan.family};
}

// Acts as `validate_schedule`, for a family.
std::string validate_family(const Schedule& wanted, const Schedule& planned, i64 tiles) {
  const auto differs = [](auto given, auto taken) {
    return given != decltype(given){} && given != taken;
  };
  // As in the general kernel, a line of one tile is serial.
  const bool is_one_tile = tiles == 1 && wanted.strategy == Strategy::kChained;
  if (differs(wanted.strategy, planned.strategy) && !is_one_tile) {
    return std::string("this family cannot be ") + kStrategyNames[int(wanted.strategy) - 1];
  }
  if (differs(wanted.threads, planned.threads)) return "threads must be 32, 64, 128 or 256";
  if (differs(wanted.tile, planned.tile)) {
    return "this family has no such tile, but has one of " + std::to_string(planned.tile);
  }
  if (differs(wanted.lanes, planned.lanes)) {
    return std::string("this family's lanes take ") + kLanesNames[int(planned.lanes) - 1];
  }
  if (differs(wanted.vector, planned.vector)) {
    return "this family's vector is " + std::to_string(planned.vector);
  }
  return "";
}

}  // namespace

PlanSummary summarise(const Kernel& kernel, const View& view, const Options& options,
                      const Schedule& wanted) {
  const LaunchPlan plan = make_plan(kernel, view, options, wanted);
  const Grid& grid = plan.grid;
  PlanSummary summary{.line_groups = grid.line_groups,
                      .tiles = grid.tiles,
                      .scratch_bytes = plan.scratch_bytes,
                      .instance = plan.instance,
                      .resident_blocks = plan.resident_blocks};
  if (plan.family == Family::kGeneral) {
    const int vector = vector_of(plan);
    summary.schedule = {plan.strategy, grid.tile_steps, lanes_of(grid),
                        grid.threads,  vector,          plan.family};
    summary.error = plan.refusal.empty() ? validate_schedule(wanted, grid, vector)
                                         : "the family does not take this call, as " + plan.refusal;
    return summary;
  }
  summary.schedule = family_schedule(plan);
  summary.error = validate_family(wanted, summary.schedule, grid.tiles);
  // The general kernel runs in place of an instance that could not be compiled.
  summary.scratch_bytes =
      std::max(plan.scratch_bytes, plan_general(kernel, view, {}).scratch_bytes);
  return summary;
}

}  // namespace jaxscan::cuda
