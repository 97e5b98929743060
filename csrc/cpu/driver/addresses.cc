#include "cpu/driver/addresses.h"

#include <algorithm>
#include <tuple>

namespace jaxscan::cpu {
namespace {

// This many vectors are prefetched, over all arrays. The widest fill a third of a first-level
// cache.
constexpr i64 kLookahead = 256;
// With fewer steps, too much of a line group is its first row, which no earlier row can prefetch.
constexpr i64 kFewSteps = 8;

template <class T>
T* offset_by(T* states, i64 bytes) {
  return states ? const_cast<char*>(static_cast<const char*>(states)) + bytes : nullptr;
}

}  // namespace

TileAddresses::TileAddresses(const View& view, const Signature& signature, const Options& options,
                             const ScanPlan& plan)
    : view_(view),
      plan_(plan),
      slots_(signature.size),
      access_(2 * slots_),
      strides_(4 * slots_),
      inside_offsets_(plan.inside * slots_),
      inside_ragged_(plan.inside),
      flagged_lanes_(plan.variant.in_order ? plan.line_groups * plan.inside * plan.strip_width
                                           : 0) {
  const VectorShape& vector_shape = plan.vector_shape;
  params_.options = options;
  params_.has_flagged_lanes = &has_flagged_lanes_;
  params_.full =
      map_lanes(view, signature, vector_shape, vector_shape.take, options.reverse, &access_[0]);
  if (vector_shape.remainder) {
    params_.ragged = map_lanes(view, signature, vector_shape, vector_shape.remainder,
                               options.reverse, &access_[slots_]);
  }
  params_.steps = plan.steps;
  params_.steps_per_vector = vector_shape.dim == view.axis ? vector_shape.take : 1;
  ragged_step_ = !vector_shape.remainder || vector_shape.dim != view.axis ? -1
                 : options.reverse                                        ? 0
                                                                          : plan.steps - 1;

  i64 *step = &strides_[0], *run = step + slots_, *next = run + slots_, *ahead = next + slots_;
  const i64 direction = options.reverse ? -1 : 1;
  i64 streams = 0;
  for (int slot = 0; slot < slots_; ++slot) {
    streams += view.arrays[slot].data && !is_per_line(signature.slots[slot].role);
  }
  const i64 distance = ceil_div<i64>(kLookahead, std::max<i64>(streams, 1));
  const i64 row = plan.inside * plan.strip_width;
  for (int slot = 0; slot < slots_; ++slot) {
    step[slot] = direction * vector_shape.stride(view, view.axis, slot);
    run[slot] = plan.along ? step[slot] : vector_shape.stride(view, plan.run_dim, slot);
    next[slot] = step[slot] / params_.steps_per_vector;
    // Look to the same place in a later block of runs: a later tile, row or strip.
    if (plan.along) {
      const i64 tiles = ceil_div(distance, plan.inside * plan.tile_steps);
      ahead[slot] = step[slot] * (plan.inside > 1 ? tiles * plan.tile_steps : distance);
    } else if (plan.run_dim > view.axis && (plan.strips == 1 || plan.steps >= kFewSteps)) {
      ahead[slot] = step[slot] * ceil_div(distance, row);
    } else {
      ahead[slot] = direction * run[slot] * plan.strip_width * ceil_div(distance, row * plan.steps);
    }
    params_.has_finals |= signature.slots[slot].role == Role::kLineOutput && view.arrays[slot].data;
  }
  step_strides_ = step;
  params_.run_strides = run;
  params_.next_strides = next;
  params_.lookahead = ahead;

  for (int slot = 0; slot < slots_; ++slot) {
    const Array& array = view.arrays[slot];
    const i64 bytes = array.part == 0 ? size_in_bytes(array) * array.parts : 0;
    if (signature.slots[slot].role == Role::kOutput && bytes >= kLargeArray) {
      pages_.emplace_back(std::piecewise_construct, std::tuple(slot),
                          std::tuple(array.data, bytes));
    }
  }

  for (i64 line = 0; line < plan.inside; ++line) {
    inside_ragged_[line] =
        add_offsets(line, plan.run_dim + 1, vector_shape.dim + 1, &inside_offsets_[line * slots_]);
  }
}

bool TileAddresses::add_offsets(i64 index, int first, int end, auto* offsets) const {
  const VectorShape& vector_shape = plan_.vector_shape;
  bool ragged = false;
  for (int d = end - 1; d >= first; --d) {
    if (d == view_.axis) continue;
    const i64 extent = vector_shape.extent(view_, d), at = index % extent;
    index /= extent;
    for (int slot = 0; slot < slots_; ++slot)
      offsets[slot] += at * vector_shape.stride(view_, d, slot);
    ragged |= d == vector_shape.dim && vector_shape.remainder && at == extent - 1;
  }
  return ragged;
}

void TileAddresses::locate(i64 index, LineGroup& group) const {
  group.index = index;
  // Line groups follow one another in the scan's direction, so that each fetches the start of the
  // next.
  if (params_.options.reverse) index = plan_.line_groups - 1 - index;
  const i64 strip = index % plan_.strips, first = strip * plan_.strip_width;
  const i64 steps_back = params_.options.reverse ? plan_.steps - 1 : 0;
  for (int slot = 0; slot < slots_; ++slot) {
    group.origin[slot] = static_cast<char*>(view_.arrays[slot].data) +
                         (first * params_.run_strides[slot] - steps_back * step_strides_[slot]);
  }
  add_offsets(index / plan_.strips, 0, plan_.run_dim, group.origin.data());
  const bool last = !plan_.along && strip == plan_.strips - 1;
  group.width =
      int(last ? plan_.vector_shape.extent(view_, plan_.run_dim) - first : plan_.strip_width);
  group.ends_ragged =
      last && plan_.run_dim == plan_.vector_shape.dim && plan_.vector_shape.remainder;
}

void TileAddresses::claim_pages(const LineGroup& group, i64 tile) const {
  if (!plan_.shares_pages) return;
  const i64 last_step = std::min((tile + 1) * plan_.tile_steps, plan_.steps) - 1;
  for (auto& [slot, pages] : pages_) {
    pages.claim(group.origin[slot] + last_step * step_strides_[slot], plan_.workers,
                params_.options.reverse);
  }
}

void TileAddresses::visit_tile(LineGroup& group, i64 tile, const Run& given) const {
  const i64 first = tile * plan_.tile_steps, end = std::min(first + plan_.tile_steps, plan_.steps);
  const i64 state_bytes = plan_.variant.state_bytes;
  const ScanRun kernel = plan_.along ? plan_.variant.along : plan_.variant.across;
  Run run = given;
  run.origin = group.cursor.data();
  run.count = plan_.along ? int(end - first) : group.width;

  for (run.step = first; run.step < (plan_.along ? first + 1 : end); ++run.step) {
    run.starts_tile = run.step == first;
    for (i64 line = 0; line < plan_.inside; ++line) {
      for (int slot = 0; slot < slots_; ++slot) {
        group.cursor[slot] = group.origin[slot] + (run.step * step_strides_[slot] +
                                                   inside_offsets_[line * slots_ + slot]);
      }
      if (inside_ragged_[line] || (!plan_.along && run.step == ragged_step_)) {
        run.ragged_begin = 0;
        run.ragged_end = run.count;
      } else if (plan_.along && first <= ragged_step_ && ragged_step_ < end) {
        run.ragged_begin = int(ragged_step_ - first);
        run.ragged_end = run.ragged_begin + 1;
      } else {
        run.ragged_begin = run.count - group.ends_ragged;
        run.ragged_end = run.count;
      }
      const i64 offset = line * group.width * state_bytes;
      run.totals = offset_by(given.totals, offset);
      run.prefix = offset_by(given.prefix, offset);
      run.previous = offset_by(given.previous, offset);
      if (plan_.variant.in_order) run.flagged_lanes = get_flags(group, line);
      kernel(params_, run);
      run.kept = offset_by(run.kept, run.count * state_bytes);
    }
  }
}

u16* TileAddresses::get_flags(const LineGroup& group, i64 line) const {
  return &flagged_lanes_[(group.index * plan_.inside + line) * plan_.strip_width];
}

void TileAddresses::rescan_flagged_lines(LineGroup& group, const SequentialScan& sequential) const {
  for (i64 line = 0; line < plan_.inside; ++line) {
    for (int i = 0; i < group.width; ++i) {
      const u16 lanes = get_flags(group, line)[i];
      if (lanes == 0) continue;
      for (int slot = 0; slot < slots_; ++slot) {
        // The offset leads from the first vector in scan order to the first in memory.
        const i64 offset = params_.options.reverse ? (plan_.steps - 1) * step_strides_[slot] : 0;
        group.cursor[slot] = group.origin[slot] + (inside_offsets_[line * slots_ + slot] +
                                                   i * params_.run_strides[slot] + offset);
      }
      sequential.scan_lanes(group.cursor.data(), group.cursor.data() + slots_, lanes);
    }
  }
}

}  // namespace jaxscan::cpu
