// Shares the boxes of a loop among threads.
#pragma once

#include <string_view>

#include "core/loop/call.h"
#include "cpu/driver/threads.h"

namespace jaxscan::cpu {

struct LoopLimits {
  i64 cost;     // A group takes this many operations for one step.
  int threads;  // Unless this is 0, it is the number to use.
  // This allows shorter boxes along the last axis. It is false where they fix the order of a sum.
  bool splits;
};

void run_loop(std::string_view name, LoopCall call, const LoopLimits& limits, const Pool& pool);

}  // namespace jaxscan::cpu
