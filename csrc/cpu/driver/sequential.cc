#include "cpu/driver/sequential.h"

#include <algorithm>
#include <bit>

namespace jaxscan::cpu {
namespace {

constexpr i64 kLookaheadSteps = 16;

}  // namespace

SequentialScan::SequentialScan(const View& view, const ScanPlan& plan, const ScanParams& params)
    : view_(view), plan_(plan), vector_params_(params) {
  for (size_t slot = 0; slot < view.arrays.size(); ++slot) {
    const Array& array = view.arrays[slot];
    lane_elements_.push_back(
        weigh_lanes(view, plan.vector_shape, [&](int d) { return view.dims[d].strides[slot]; }));
    const i64 stride = view.dims[view.axis].strides[slot] * array.element_bytes();
    step_strides_.push_back(params.options.reverse ? -stride : stride);
    lookahead_.push_back(kLookaheadSteps * step_strides_.back());
    scalar_access_.push_back({.table = {}, .count = 1, .type = array.type, .rearranged = false});
  }
  vector_params_.steps = view.length();
  vector_params_.steps_per_vector = 1;
  vector_params_.run_strides = vector_params_.next_strides = step_strides_.data();
  vector_params_.lookahead = lookahead_.data();
  scalar_params_ = vector_params_;
  scalar_params_.full = {};
  scalar_params_.full.access = scalar_access_.data();
  std::ranges::fill(scalar_params_.full.next.lanes, -1);
}

void SequentialScan::scan_lanes(char* const* origin, char** cursor, u32 lanes) const {
  const LaneMap& map = vector_params_.full;
  const int rank = int(view_.dims.size());
  const bool has_one_step = plan_.vector_shape.dim > view_.axis;
  if (has_one_step && std::popcount(lanes) == std::ranges::count(map.used.lanes, -1)) {
    return scan_from_lane(vector_params_, origin, cursor, 0);
  }
  const int lanes_per_step = has_one_step ? 0 : int(view_.elements(view_.axis + 1, rank));
  u32 first_lanes = 0;  // Each line counts once, by the lane of its first step in memory.
  for (; lanes != 0; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    first_lanes |= 1u << (lane - map.step.lanes[lane] * lanes_per_step);
  }
  for (; first_lanes != 0; first_lanes &= first_lanes - 1) {
    scan_from_lane(scalar_params_, origin, cursor, std::countr_zero(first_lanes));
  }
}

void SequentialScan::scan_from_lane(const ScanParams& params, char* const* origin, char** cursor,
                                    int lane) const {
  const i64 steps_back = params.options.reverse ? params.steps - 1 : 0;
  for (size_t slot = 0; slot < view_.arrays.size(); ++slot) {
    const i64 offset = i64(lane_elements_[slot].lanes[lane]) * view_.arrays[slot].element_bytes();
    cursor[slot] = origin[slot] + (offset - steps_back * step_strides_[slot]);
  }
  plan_.variant.in_order(params, {.origin = cursor});
}

}  // namespace jaxscan::cpu
