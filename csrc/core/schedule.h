// A schedule says how a scan is cut among workers, and a summary says what a planner made of it.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>

#include "core/base.h"

namespace jaxscan {

enum class Strategy { kAny, kSerial, kChained, kTwoPass };
enum class Lanes { kAny, kSteps, kLines };
// CUDA has a family of kernels for each common layout. The CPU has only general ones.
enum class Family { kAny, kGeneral, kRows, kRowReductions, kPanels, kLongLines };

// These are the public names of the values above, but for kAny, which is None.
inline constexpr const char* kStrategyNames[] = {"serial", "chained", "two_pass"};
inline constexpr const char* kLanesNames[] = {"steps", "lines"};
inline constexpr const char* kFamilyNames[] = {"general", "rows", "row_reductions", "panels",
                                               "long_lines"};

// docs/tuning.md says what each field means. Zeros are left to the planner, which comes as near to
// the others as it can: XLA may hand it a shard of the arrays that the schedule was checked for.
struct Schedule {
  Strategy strategy = Strategy::kAny;
  int tile = 0;
  Lanes lanes = Lanes::kAny;
  int threads = 0;
  int vector = 0;
  Family family = Family::kAny;
  // The stress tests of CUDA set these two, so that short inputs have many tiles and deep trees.
  int run = 0;
  int radix_bits = 0;

  bool operator==(const Schedule&) const = default;

  // Reads the first six fields in order, as `encode` in jaxscan/_tuning/plan.py writes them.
  static Schedule decode(std::span<const i32> fields) {
    if (fields.size() != 6 || std::ranges::min(fields) < 0 || fields[0] > int(Strategy::kTwoPass) ||
        fields[2] > int(Lanes::kLines) || fields[5] > int(Family::kLongLines)) {
      throw std::invalid_argument("the schedule is out of range");
    }
    return {Strategy(fields[0]), fields[1], Lanes(fields[2]),
            fields[3],           fields[4], Family(fields[5])};
  }
};

struct PlanSummary {
  Schedule schedule;  // This is the schedule as it runs, with no field left open.
  i64 line_groups;    // The lines of a group are scanned together, from first step to last.
  i64 tiles;          // Each group is cut into this many.
  i64 scratch_bytes;
  bool can_transpose = false;  // A build that does or does not transpose could change `lanes`.
  std::string error{};         // This says why the caller's schedule cannot run, or is empty.
  // These two are for CUDA, and are as in `LaunchPlan`.
  std::string instance{};
  int resident_blocks = 0;
};

}  // namespace jaxscan
