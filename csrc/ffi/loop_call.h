// Decodes a call of a loop. jaxscan/_runtime/loops.py writes it.
//
// The attribute `slots` has the kernel's number for each operand and result but the scratch. A
// kernel works out every stride from the extents of the batch axes, which are in `extents`. Where
// XLA may have cut an axis among devices, `sources` names a buffer and its axis to read that from.
#pragma once

#include "core/loop/call.h"
#include "ffi/call.h"

namespace jaxscan::ffi {

// Throws std::invalid_argument if the call is malformed.
inline LoopCall decode_loop(const Call& call) {
  using Numbers = xf::Span<const int64_t>;
  const auto slots = call.slots();
  const auto extents = call.attribute<Numbers>("extents"), boxes = call.attribute<Numbers>("boxes");
  const auto sources = call.attribute<Numbers>("sources");
  const size_t operands = call.operands.size(), axes = extents.size();
  if (axes < 1 || axes > kMaxLoopAxes || boxes.size() != axes || sources.size() != 2 * axes) {
    throw std::invalid_argument("extents, boxes and sources must describe the same axes");
  }

  LoopCall loop{{call.attribute<int64_t>("length")},
                int(axes),
                call.attribute<int32_t>("width"),
                std::vector<char*>(slots.size()),
                std::vector<i64>(slots.size())};
  std::vector<xf::AnyBuffer> buffers;
  for (size_t i = 0; i < slots.size(); ++i) {
    buffers.push_back(call.operand_or_result(i));
    loop.arrays.at(slots[i]) = static_cast<char*>(buffers[i].untyped_data());
    loop.result_bytes[slots[i]] = i < operands ? 0 : buffers[i].size_bytes();
  }
  for (size_t axis = 0; axis < axes; ++axis) {
    i64 extent = extents[axis];
    if (const i64 source = sources[2 * axis]; source >= 0) {
      const auto dims = buffers.at(source).dimensions();
      extent = std::vector<i64>(dims.begin(), dims.end()).at(sources[2 * axis + 1]);
    }
    if (extent < 1 || boxes[axis] < 1) throw std::invalid_argument("an axis or a box is empty");
    loop.shape.extents[axis] = extent;
    loop.shape.box_extents[axis] = boxes[axis];
  }
  return loop;
}

}  // namespace jaxscan::ffi
