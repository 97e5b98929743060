// Cuts a reduction's view into tiles of vectors, whatever the thread count.
#pragma once

#include "cpu/driver/lanes.h"

namespace jaxscan::cpu {

inline constexpr int kReducedSlot = 1;  // This is the slot of x.

// This holds either the reduced dimensions or the kept ones, counted in vectors and cut into chunks
// of one shape.
class ChunkedDims {
 public:
  // Adds the next dimension outwards. A chunk takes at most `most` of its indices.
  void add(i64 extent, Offset stride, i64 most);

  i64 chunks() const { return chunks_; }
  i64 chunk_size() const { return i64(table_.size()); }
  OffsetTable chunk(i64 index) const;

 private:
  struct Outer {
    i64 extent;
    Offset stride;
  };
  std::vector<Offset> table_{{}};
  std::vector<Outer> outer_;  // These lead from one chunk to another, innermost first.
  i64 chunks_ = 1;
  int last_count_ = 1;  // The last chunk along the split dimension has this many vectors.
};

// A tile is a chunk of lines and a chunk of steps.
struct Tiling {
  ChunkedDims lines;
  ChunkedDims steps;
  ReduceParams params{};  // The caller still has to set the options and the arrays.

  // `tile_steps` is in vectors. With 0, a tile has as many as suit the cache.
  Tiling(const View& view, const VectorShape& vector_shape, i64 tile_steps);
};

}  // namespace jaxscan::cpu
