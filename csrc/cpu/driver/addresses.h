// Turns a plan into addresses: the runs that make up each tile of each line group.
#pragma once

#include <list>
#include <vector>

#include "cpu/driver/pages.h"
#include "cpu/driver/plan.h"
#include "cpu/driver/sequential.h"

namespace jaxscan::cpu {

struct LineGroup {
  // Each slot has the address of the first line's first step, in scan order.
  std::vector<char*> origin;
  int width;  // Its strip is this many vectors wide.
  i64 index;
  bool ends_ragged;           // The strip's last vector is ragged.
  std::vector<char*> cursor;  // This is room for two origins of runs.

  // The spare entries keep these off the cache lines of the next worker's.
  explicit LineGroup(size_t slots) : origin(slots + 16), cursor(2 * slots + 16) {}
};

class TileAddresses {
 public:
  TileAddresses(const View& view, const Signature& signature, const Options& options,
                const ScanPlan& plan);
  TileAddresses(const TileAddresses&) = delete;

  const Options& options() const { return params_.options; }
  const ScanParams& params() const { return params_; }

  void locate(i64 index, LineGroup& group) const;

  // Calls the kernel on each run of a tile. `run` says what to do, and has the whole group's
  // states.
  void visit_tile(LineGroup& group, i64 tile, const Run& run) const;

  // Maps the results' pages as far as a tile reaches, if other threads write to them too.
  void claim_pages(const LineGroup& group, i64 tile) const;

  // These two run once every tile is stored. The second scans a group's flagged lines in order.
  bool has_flagged_lanes() const { return has_flagged_lanes_; }
  void rescan_flagged_lines(LineGroup& group, const SequentialScan& sequential) const;

 private:
  // Returns the flags of the run that has this index among the dimensions inside `run_dim`.
  u16* get_flags(const LineGroup& group, i64 line) const;

  // Adds to `offsets` the position of a flat index over dimensions [first, end), except for the
  // axis. Returns whether that position is ragged.
  bool add_offsets(i64 index, int first, int end, auto* offsets) const;

  const View& view_;
  const ScanPlan& plan_;
  const int slots_;
  // Each large result has an entry, with its slot.
  mutable std::list<std::pair<int, Pages>> pages_;
  std::vector<Access> access_;
  std::vector<i64> strides_;
  const i64* step_strides_;
  i64 ragged_step_;  // This counts in scan order, and is negative if no step is ragged.
  std::vector<i64> inside_offsets_;  // It is indexed by line, then by slot.
  std::vector<char> inside_ragged_;
  ScanParams params_{};
  // Each line of vectors has a mask, if the operator checks its range.
  mutable std::vector<u16> flagged_lanes_;
  bool has_flagged_lanes_ = false;
};

}  // namespace jaxscan::cpu
