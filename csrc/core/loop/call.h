// Describes a call of a loop to the host code of a back end.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "core/loop/shape.h"

namespace jaxscan {

struct LoopCall {
  LoopShape shape;
  int axes;
  int width;  // On the CPU a group has this many problems, and on CUDA a block this many threads.
  std::vector<char*> arrays;
  std::vector<i64> result_bytes;  // There is one for each array, which is 0 for an operand.

  // Fills in `shape.boxes`, and returns their product. Throws std::invalid_argument.
  u32 count_boxes() {
    i64 total = 1;
    for (int axis = 0; axis < axes; ++axis) {
      const i64 boxes = ceil_div(shape.extents[axis], shape.box_extents[axis]);
      if (boxes > INT32_MAX / total) throw std::invalid_argument("the loop has too many problems");
      shape.boxes[axis] = u32(boxes);
      total *= boxes;
    }
    return u32(total);
  }
};

}  // namespace jaxscan
