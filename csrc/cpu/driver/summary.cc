#include "cpu/driver/summary.h"

#include <algorithm>

#include "cpu/driver/threads.h"

namespace jaxscan::cpu {
namespace {

// Returns why the schedule that was `wanted` is illegal, or nothing if it is legal.
std::string validate_schedule(const PlanSummary& summary, const View& view,
                              const VectorShape& vector_shape, const Schedule& wanted) {
  using std::to_string;
  const Schedule& planned = summary.schedule;
  const i64 held = vector_shape.steps(view), tile = std::min<i64>(wanted.tile, view.length());
  if (wanted.family > Family::kGeneral) return "only CUDA has that family";
  if (wanted.threads > kMaxWorkers) return "threads is at most " + to_string(kMaxWorkers);
  if (wanted.vector && wanted.vector != vector_shape.lanes) {
    return "vector must fill a register of 16 bytes or more, and this processor's widest holds " +
           to_string(vector_shape.lanes) + " of these elements";
  }
  if (tile && tile < held) return "tile is less than the " + to_string(held) + " steps in a vector";
  if (tile > kMaxTileVectors * held) {
    return "tile is at most " + to_string(kMaxTileVectors * held) + " steps here";
  }
  if (wanted.lanes == Lanes::kAny || wanted.lanes == planned.lanes || summary.can_transpose ||
      view.length() == 1) {
    return "";
  }
  if (wanted.lanes == Lanes::kSteps) {
    return "lanes cannot take steps, as one step's lines fill over half a vector";
  }
  return "lanes can take lines that lie along memory only in a scan whose tiles have " +
         to_string(vector_shape.lanes * vector_shape.lanes) + " steps or more, to transpose";
}

}  // namespace

i64 tile_vectors(const View& view, const VectorShape& vector_shape, const Schedule& schedule) {
  return schedule.tile
             ? std::clamp<i64>(schedule.tile / vector_shape.steps(view), 1, kMaxTileVectors)
             : 0;
}

int count_workers(const Schedule& schedule, i64 vectors, int threads) {
  if (schedule.threads) return std::min(schedule.threads, kMaxWorkers);
  return int(std::clamp<i64>(vectors / kWorkerVectors, 1, std::clamp(threads, 1, kMaxWorkers)));
}

PlanSummary complete_summary(PlanSummary summary, const View& view, const VectorShape& vector_shape,
                             i64 tile_vectors, bool transposes, const Schedule& wanted) {
  const i64 held = vector_shape.steps(view);
  summary.schedule.tile = int(tile_vectors * held);
  summary.schedule.lanes =
      held == 1 || (summary.can_transpose && transposes) ? Lanes::kLines : Lanes::kSteps;
  summary.schedule.vector = vector_shape.lanes;
  summary.error = validate_schedule(summary, view, vector_shape, wanted);
  return summary;
}

}  // namespace jaxscan::cpu
