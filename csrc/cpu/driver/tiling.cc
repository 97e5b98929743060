#include "cpu/driver/tiling.h"

#include <algorithm>

#include "cpu/driver/prefix_tree.h"
#include "cpu/driver/summary.h"

namespace jaxscan::cpu {
namespace {

// A tile is read in any order, so its vectors should fit in the first-level cache.
constexpr i64 kTileVectors = 512;
// A tile of one line is read once, in a few streams, which are faster if they span many pages. But
// each call fills a table of a tile's steps, so a longer one must be a small share of the whole.
constexpr i64 kMinLongTiles = 256;
constexpr i64 kMaxLines = 512;
// With fewer steps, a tile's totals cost too much beside its steps.
constexpr i64 kMinSteps = 16;
constexpr i64 kRowLookahead = 512;  // This is in bytes.
// These describe a small first-level cache.
constexpr i64 kWays = 8, kWayBytes = 4096;

// A vector that is part of a cache line needs that line to stay for the next. Rows that are whole
// ways apart fall in one set, and short rows compete with the next tile as it is fetched.
i64 fewest_steps(i64 vector_bytes, i64 row_bytes) {
  const bool crowded = row_bytes <= kWayBytes || row_bytes % kWayBytes == 0;
  return vector_bytes < kCacheLine && crowded ? kWays : kMinSteps;
}

void map_lines(const View& view, const VectorShape& vector_shape, const std::vector<i64>& weights,
               ReduceParams& params) {
  const int rank = int(view.dims.size());
  params.step =
      weigh_lanes(view, vector_shape, [&](int d) { return view.dims[d].along ? weights[d] : 0; });
  const LaneTable line =
      weigh_lanes(view, vector_shape, [&](int d) { return view.dims[d].along ? 0 : weights[d]; });
  for (bool ragged : {false, true}) {
    const i64 take = ragged && vector_shape.remainder ? vector_shape.remainder : vector_shape.take;
    params.elements[ragged] = int(take * view.elements(vector_shape.dim + 1, rank));
    params.lines[ragged] = line.lanes[params.elements[ragged] - 1] + 1;
  }

  int lane_of[kMaxLanes][kMaxLanes];  // It is indexed by line, then by step.
  const int used = params.elements[0], steps = used / params.lines[0];
  for (int lane = 0; lane < used; ++lane) lane_of[line.lanes[lane]][params.step.lanes[lane]] = lane;
  for (int i = 0; i < params.lines[0]; ++i) params.leaders.lanes[i] = lane_of[i][0];
  for (int lane = 0; lane < kMaxLanes; ++lane) params.lane.lanes[lane] = lane;
  for (; (1 << params.rounds) < steps; ++params.rounds) {
    for (int lane = 0; lane < used; ++lane) {
      const int later = params.step.lanes[lane] + (1 << params.rounds);
      params.partners[params.rounds].lanes[lane] =
          later < steps ? lane_of[line.lanes[lane]][later] : -1;
    }
  }
}

}  // namespace

void ChunkedDims::add(i64 extent, Offset stride, i64 most) {
  const i64 take = outer_.empty() ? ceil_div(extent, ceil_div(extent, std::max<i64>(most, 1))) : 1;
  const i64 inside = chunk_size(), chunks = ceil_div(extent, take);
  if (outer_.empty()) last_count_ = int(inside * (extent - (chunks - 1) * take));
  table_.resize(inside * take);
  for (i64 i = inside; i < inside * take; ++i) table_[i] = table_[i - inside] + stride;
  if (chunks > 1) outer_.push_back({chunks, stride * take});
  chunks_ *= chunks;
}

OffsetTable ChunkedDims::chunk(i64 index) const {
  OffsetTable offsets{{}, table_.data(), int(chunk_size())};
  for (const Outer& outer : outer_) {
    const i64 at = index % outer.extent;
    index /= outer.extent;
    offsets.base = offsets.base + outer.stride * at;
    if (&outer == outer_.data() && at == outer.extent - 1) offsets.count = last_count_;
  }
  return offsets;
}

Tiling::Tiling(const View& view, const VectorShape& vector_shape, i64 tile_steps) {
  // A dimension's weight is its stride in the flat index of steps, or of lines.
  std::vector<i64> weights(view.dims.size());
  i64 counts[2] = {1, 1};
  for (int d = int(view.dims.size()) - 1; d >= 0; --d) {
    weights[d] = counts[view.dims[d].along];
    counts[view.dims[d].along] *= view.dims[d].extent;
  }
  map_lines(view, vector_shape, weights, params);
  params.ragged_edge =
      vector_shape.remainder ? vector_shape.extent(view, vector_shape.dim) - 1 : -1;

  const i64 vector_bytes = vector_shape.lanes * view.arrays[kReducedSlot].element_bytes();
  const i64 line_tile = std::clamp(view.elements() / vector_shape.lanes / kMinLongTiles,
                                   kTileVectors, kMaxTileVectors);
  // A tile grows outwards for as long as it is contiguous, and then only to get enough steps.
  for (int d = vector_shape.dim; d >= 0; --d) {
    const bool contiguous = lines.chunks() == 1 && steps.chunks() == 1;
    const i64 room = contiguous ? kTileVectors / (lines.chunk_size() * steps.chunk_size()) : 1;
    const Offset stride{vector_shape.stride(view, d, kReducedSlot),
                        weights[d] * (d == vector_shape.dim ? vector_shape.take : 1),
                        d == vector_shape.dim};
    if (view.dims[d].along) {
      const i64 taken = steps.chunk_size();
      const bool one_line = contiguous && lines.chunk_size() == 1;
      const i64 most = one_line ? line_tile / taken : room;
      const i64 usual = std::max(most, ceil_div(fewest_steps(vector_bytes, stride.bytes), taken));
      steps.add(vector_shape.extent(view, d), stride, tile_steps ? tile_steps / taken : usual);
    } else {
      lines.add(vector_shape.extent(view, d), stride,
                std::min(room, kMaxLines / lines.chunk_size()));
    }
  }
  // Look to the same place in the next tile, or along the rows if two tiles overflow the cache.
  const ChunkedDims& fastest = steps.chunks() > 1 ? steps : lines;
  const bool wide = lines.chunk_size() * steps.chunk_size() > 2 * kTileVectors;
  params.lookahead = wide ? kRowLookahead : fastest.chunk(1).base.bytes;
}

}  // namespace jaxscan::cpu
