#include "cpu/driver/plan.h"

#include <algorithm>
#include <bit>

#include "cpu/driver/summary.h"

namespace jaxscan::cpu {
namespace {

constexpr i64 kTileSteps = 64;
// Across lines a tile is a plain loop, with no blocks (core/accumulator.h) to bound its rounding.
constexpr i64 kSummedTileSteps = 16;
// Along a row a whole call is spent on one tile, which for a small state is worth a longer one.
constexpr i64 kRowTileSteps = 256;
// A shorter run is not worth a kernel call. A vector of a wide state counts as several.
constexpr i64 kMinRun = 16;
// Runs that skip over more than this no longer share cached lines with their neighbours.
constexpr i64 kMaxInside = 256;
// With this many lines, a group's states stay in the first two levels of cache. Threads that take
// wide strips write each page of a result soon after the system has cleared it, while it is still
// cached.
constexpr i64 kGroupLines = 512;
// With this many vectors, a chained task's states stay in the second-level cache until it stores
// them.
constexpr i64 kChainedVectors = 4096;
// Two threads that fault on the same huge page both clear it, so serial tasks span a few.
constexpr i64 kSerialVectors = 131072;
// Shorter lines gain little from a chain, and its scratch would be a larger share of the input.
constexpr i64 kMinChainedTiles = 8;

const KernelVariant& variant_for(const Kernel& kernel, const View& view) {
  if (view.arrays[Resets::kSlot].type == DType::kAbsent) return kernel.plain;
  if (!kernel.segmented.combine) throw std::invalid_argument("this kernel takes no resets");
  return kernel.segmented;
}

i64 row_tile_steps(const Kernel& kernel) {
  return std::clamp<i64>(std::bit_floor(u64(2 * kRowTileSteps / kernel.weight)), kTileSteps,
                         kRowTileSteps);
}

// Returns whether whole line groups would leave the workers idle for more than a quarter of their
// time.
bool too_few(i64 line_groups, i64 workers) {
  return 4 * line_groups < 3 * workers * ceil_div(line_groups, workers);
}

}  // namespace

ScanPlan::ScanPlan(const Kernel& kernel, const View& view, const Schedule& schedule, int threads)
    : vector_shape(view, kernel.lanes, schedule.lanes), variant(variant_for(kernel, view)) {
  steps = vector_shape.extent(view, view.axis);

  i64 spanned = 1;
  for (run_dim = vector_shape.dim; run_dim > 0; --run_dim) {
    const i64 extent = vector_shape.extent(view, run_dim);
    if (extent * kernel.weight >= kMinRun || spanned * extent > kMaxInside) break;
    spanned *= extent;
  }
  along = run_dim == view.axis;
  const i64 usual = vector_shape.dim == view.axis   ? row_tile_steps(kernel)
                    : !along && variant.accumulates ? kSummedTileSteps
                                                    : kTileSteps;
  tile_steps = std::min(steps, schedule.tile ? tile_vectors(view, vector_shape, schedule) : usual);
  tiles = ceil_div(steps, tile_steps);
  inside = run_dim < view.axis ? spanned / steps : spanned;
  i64 outside = 1;
  for (int d = 0; d < run_dim; ++d) outside *= d == view.axis ? 1 : vector_shape.extent(view, d);
  const i64 width = along ? 1 : vector_shape.extent(view, run_dim);
  const i64 vectors = outside * width * inside * steps;
  workers = count_workers(schedule, vectors * kernel.weight, threads);

  const auto cut_strips = [&](i64 at_least) {
    strip_width = ceil_div(width, at_least);
    strips = ceil_div(width, strip_width);
    line_groups = outside * strips;
  };
  cut_strips(ceil_div(width, std::max(kMinRun, kGroupLines / kernel.weight / spanned)));
  if (too_few(line_groups, workers)) {
    cut_strips(std::max(strips, std::min(ceil_div<i64>(strips, workers) * workers,
                                         width * kernel.weight / kMinRun)));
  }
  strategy = schedule.strategy;
  if (strategy == Strategy::kAny) {
    const bool is_long = std::min(tiles, ceil_div(steps, kTileSteps)) >= kMinChainedTiles;
    const bool chains = too_few(line_groups, workers) && is_long;
    strategy = chains ? Strategy::kChained : Strategy::kSerial;
  }

  const i64 share = ceil_div<i64>(vectors, workers == 1 ? 1 : 4 * workers);
  const i64 lines = inside * strip_width;
  task_groups = std::max<i64>(1, std::min(share, kSerialVectors) / (steps * lines));
  task_tiles =
      std::max<i64>(1, std::min(share, kChainedVectors / kernel.weight) / (tile_steps * lines));
  const bool serial = strategy == Strategy::kSerial;
  tasks = serial ? ceil_div(line_groups, task_groups) : line_groups * ceil_div(tiles, task_tiles);
  const bool interleaved =
      run_dim > view.axis && strips > 1 && task_groups * lines < kSerialVectors / 4;
  shares_pages = workers > 1 && (!serial || interleaved);
}

PlanSummary summarise_scan(const Kernel& kernel, const View& view, const Schedule& schedule,
                           int threads) {
  const ScanPlan plan(kernel, view, schedule, threads);
  PlanSummary summary{{.strategy = plan.strategy, .threads = plan.workers},
                      plan.line_groups,
                      plan.tiles,
                      plan.scratch_bytes()};
  summary.can_transpose = plan.along && plan.vector_shape.dim == view.axis &&
                          plan.vector_shape.take == kernel.lanes &&
                          std::min(plan.tile_steps, view.length() / kernel.lanes) >= kernel.lanes;
  return complete_summary(summary, view, plan.vector_shape, plan.tile_steps,
                          plan.variant.transposes, schedule);
}

}  // namespace jaxscan::cpu
