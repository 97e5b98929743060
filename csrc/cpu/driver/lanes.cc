#include "cpu/driver/lanes.h"

#include <algorithm>

namespace jaxscan::cpu {

VectorShape::VectorShape(const View& view, int lanes, Lanes bound)
    : lanes(lanes), dim(int(view.dims.size()) - 1) {
  const int outermost = bound == Lanes::kLines && view.axis < dim ? view.axis + 1 : 0;
  i64 inside = 1;
  while (dim > outermost && inside * view.dims[dim].extent <= lanes)
    inside *= view.dims[dim--].extent;
  take = std::min(view.dims[dim].extent, lanes / inside);
  remainder = view.dims[dim].extent % take;
}

i64 VectorShape::steps(const View& view) const {
  i64 count = 1;
  for (int d = dim; d <= view.axis; ++d) {
    if (view.dims[d].along) count *= d == dim ? take : view.dims[d].extent;
  }
  return count;
}

LaneMap map_lanes(const View& view, const Signature& signature, const VectorShape& vector_shape,
                  i64 take, bool reverse, Access* access) {
  const int rank = int(view.dims.size()), axis = view.axis;
  const int used = int(take * view.elements(vector_shape.dim + 1, rank));
  const int capacity = int(vector_shape.take * view.elements(vector_shape.dim + 1, rank));
  const int steps =
      vector_shape.dim > axis ? 1 : int(vector_shape.dim == axis ? take : view.length());
  const int pitch = vector_shape.dim > axis ? 0 : int(view.elements(axis + 1, rank));
  const int ahead = reverse ? -pitch : pitch;

  LaneMap map{};
  map.access = access;
  map.step = weigh_lanes(view, vector_shape, [&](int d) { return d == axis; });
  while ((1 << map.rounds) < steps) ++map.rounds;
  for (int lane = 0; lane < kMaxLanes; ++lane) {
    const int order = reverse ? steps - 1 - map.step.lanes[lane] : map.step.lanes[lane];
    for (int round = 0; round < kMaxRounds; ++round) {
      map.earlier[round].lanes[lane] = order >= (1 << round) ? lane - ahead * (1 << round) : -1;
    }
    map.used.lanes[lane] = -(lane < used);
    map.next.lanes[lane] = order < steps - 1 ? lane + ahead : -1;
    // This is also right for the lanes beyond a ragged edge, whose total a reversed scan hands to a
    // full vector.
    map.last.lanes[lane] = lane + ahead * (steps - 1 - order);
  }

  for (int slot = 0; slot < signature.size; ++slot) {
    Access& entry = access[slot];
    entry.type = view.arrays[slot].type;
    if (entry.type == DType::kAbsent) continue;
    const LaneTable element =
        weigh_lanes(view, vector_shape, [&](int d) { return view.dims[d].strides[slot]; });
    entry.count = element.lanes[used - 1] + 1;
    if (entry.count > used) throw std::invalid_argument("an array has gaps within a vector");
    // A full vector decides this, because a state loaded at a ragged edge is carried into one.
    entry.rearranged = element.lanes[capacity - 1] != capacity - 1;
    if (signature.slots[slot].role == Role::kLineOutput) {
      for (int lane = 0; lane < used; ++lane)
        entry.table.lanes[element.lanes[lane]] = map.last.lanes[lane];
    } else {
      entry.table = element;
    }
  }

  for (const DType floats : {DType::kBF16, DType::kF32}) {
    bool is_plain = true;
    for (int slot = Resets::kSlot + 1; slot < signature.size; ++slot) {
      const Slot& declared = signature.slots[slot];
      const DType type = declared.type == DType::kF32 ? floats : declared.type;
      is_plain &=
          is_per_line(declared.role) || (access[slot].type == type && !access[slot].rearranged);
    }
    if (is_plain) map.plain = floats;
  }
  return map;
}

}  // namespace jaxscan::cpu
