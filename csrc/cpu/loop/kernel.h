// This is what the library of a generated loop exports to the driver.
#pragma once

#include "core/loop/shape.h"

namespace jaxscan::cpu {

inline constexpr int kLoopAlignment = 64;

struct LoopKernel {
  // A worker's scratch has `worker_bytes`, and `group_bytes` more for each group in a box.
  i64 worker_bytes;
  i64 group_bytes;
  void (*run_box)(const LoopShape& shape, char* const* arrays, u32 box, char* scratch);
};

}  // namespace jaxscan::cpu
