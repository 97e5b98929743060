// Decides in what order a view's vectors are visited, and by which thread.
//
// The arithmetic is fixed by the shape and the schedule: tiles of `tile_steps` vectors, combined in
// kTree's order. All else may depend on the thread count, because none of it changes a bit.
#pragma once

#include "core/schedule.h"
#include "cpu/driver/lanes.h"
#include "cpu/driver/prefix_tree.h"

namespace jaxscan::cpu {

// Sizes are in vectors. The lines of a line group are scanned together, from their first step to
// their last. A group is a strip of the run dimension (unless that is the axis), times the
// dimensions inside it.
struct ScanPlan {
  VectorShape vector_shape;
  const KernelVariant& variant;
  i64 steps;
  i64 tile_steps;
  i64 tiles;

  int run_dim;  // This is the innermost dimension that is long enough to be worth a kernel call.
  bool along;   // This is true if `run_dim` is the axis.
  i64 inside;   // The dimensions inside `run_dim` have this many lines.
  i64 strip_width;
  i64 strips;
  i64 line_groups;

  // In a serial scan, a task is whole line groups. In a chained scan, it is some tiles of one
  // group, which the worker scans separately, and stores once the task before it has handed over
  // their prefix. In a two-pass scan, those same tasks run twice: first for their tiles' totals and
  // then from their prefixes.
  int workers;
  Strategy strategy;
  i64 task_groups;
  i64 task_tiles;
  i64 tasks;
  bool shares_pages;  // Tasks that run at once write to the same huge pages.

  ScanPlan(const Kernel& kernel, const View& view, const Schedule& schedule, int threads);

  // Returns the size of one state for each line of a group.
  i64 group_state_bytes() const {
    return whole_cache_lines(inside * strip_width * variant.state_bytes);
  }
  // In scratch, each chained group has a cache line that says whose turn it is, and its tree's
  // levels.
  i64 chain_bytes() const { return kCacheLine + kTree.levels(tiles) * group_state_bytes(); }
  i64 scratch_bytes() const {
    if (strategy == Strategy::kSerial) return 0;
    return kCacheLine +
           line_groups *
               (strategy == Strategy::kChained ? chain_bytes() : tiles * group_state_bytes());
  }
};

PlanSummary summarise_scan(const Kernel& kernel, const View& view, const Schedule& schedule,
                           int threads);

}  // namespace jaxscan::cpu
