// Scans in order the lines that a kernel has flagged (core/range_check.h).
#pragma once

#include <vector>

#include "cpu/driver/plan.h"

namespace jaxscan::cpu {

class SequentialScan {
 public:
  // `params` are those of the parallel scan.
  SequentialScan(const View& view, const ScanPlan& plan, const ScanParams& params);
  SequentialScan(const SequentialScan&) = delete;

  // Scans each line that has a lane in the mask `lanes`. For each slot, `origin` has the address of
  // the lines' first vector in memory. `cursor` is room for as many addresses.
  void scan_lanes(char* const* origin, char** cursor, u32 lanes) const;

 private:
  // Scans from the element that is in `lane` of the first vector in memory.
  void scan_from_lane(const ScanParams& params, char* const* origin, char** cursor, int lane) const;

  const View& view_;
  const ScanPlan& plan_;
  std::vector<LaneTable> lane_elements_;  // For each slot, this has each lane's element offset.
  std::vector<i64> step_strides_;
  std::vector<i64> lookahead_;
  std::vector<Access> scalar_access_;
  ScanParams vector_params_;  // These take all the lanes of a full vector, if it has only one step.
  ScanParams scalar_params_;  // These take one line, in lane 0.
};

}  // namespace jaxscan::cpu
