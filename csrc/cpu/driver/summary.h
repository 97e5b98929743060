// The planners of scans and of reductions share these functions, which apply and check a schedule.
#pragma once

#include "core/schedule.h"
#include "cpu/driver/lanes.h"

namespace jaxscan::cpu {

// A worker keeps a state for each vector of a tile.
inline constexpr i64 kMaxTileVectors = 4096;

// Returns the number of vectors in a tile, or 0 if the schedule leaves that open.
i64 tile_vectors(const View& view, const VectorShape& vector_shape, const Schedule& schedule);

// Returns the schedule's threads, or else as many of the pool's `threads` as the work is worth.
int count_workers(const Schedule& schedule, i64 vectors, int threads);

// Fills in a summary that has its strategy, threads, line groups, tiles and scratch. If that is not
// the schedule that was `wanted`, its `error` says why.
PlanSummary complete_summary(PlanSummary summary, const View& view, const VectorShape& vector_shape,
                             i64 tile_vectors, bool transposes, const Schedule& wanted);

}  // namespace jaxscan::cpu
