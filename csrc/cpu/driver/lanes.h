// Cuts a view into vectors, and builds the tables that tell a kernel where its lanes are.
#pragma once

#include "core/schedule.h"
#include "core/view.h"
#include "cpu/kernel.h"

namespace jaxscan::cpu {

// A vector takes `take` indices of dimension `dim`, and all of every dimension inside it.
struct VectorShape {
  int lanes;
  int dim;
  i64 take;
  // The last vector along `dim` takes this many if that is fewer. Otherwise it is 0.
  i64 remainder;

  // If the schedule puts lanes on lines, and several lines are adjacent in memory, a vector holds
  // only one step.
  VectorShape(const View& view, int lanes, Lanes bound);

  // Returns the number of steps that a full vector has of one line.
  i64 steps(const View& view) const;

  // Returns a dimension's extent in vectors.
  i64 extent(const View& view, int d) const {
    return d > dim ? 1 : ceil_div(view.dims[d].extent, d == dim ? take : 1);
  }

  // Returns the bytes from one vector to the next.
  i64 stride(const View& view, int d, int slot) const {
    return d > dim ? 0
                   : view.dims[d].strides[slot] * view.arrays[slot].element_bytes() *
                         (d == dim ? take : 1);
  }
};

// Returns, for each lane of a vector, the sum of its indices weighted by `weight(dim)`.
LaneTable weigh_lanes(const View& view, const VectorShape& vector_shape, auto weight) {
  LaneTable sums{};
  int filled = 1;
  for (int d = int(view.dims.size()) - 1; d >= vector_shape.dim; --d) {
    const int span = filled * int(d == vector_shape.dim ? vector_shape.take : view.dims[d].extent);
    const int step = int(weight(d));
    for (int lane = filled; lane < span; ++lane)
      sums.lanes[lane] = sums.lanes[lane - filled] + step;
    filled = span;
  }
  return sums;
}

// Returns the map of a vector that takes `take` indices. It points to `access`, which has an entry
// for each slot.
LaneMap map_lanes(const View& view, const Signature& signature, const VectorShape& vector_shape,
                  i64 take, bool reverse, Access* access);

}  // namespace jaxscan::cpu
