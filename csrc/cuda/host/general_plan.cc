// Plans a launch of the general kernel.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/host/plan.h"

namespace jaxscan::cuda {
namespace {

// Five blocks with this much shared memory fit in an H100's multiprocessor, so that some are always
// in flight while others wait for a prefix. CUDA takes 1 KiB more for each.
constexpr int kResidentBlocks = 5;
constexpr int kResidentBytes = 45568;
// A tile's operands take about this much of it.
constexpr int kTileBytes = 43 << 10;
// Whatever its run, a thread takes a thousand instructions to find its place and join the others.
constexpr int kThreads = 128;
// A column of a long line has at least this many runs. They set the radix of its tree.
constexpr int kMinRuns = 4;
// A generated operator's block gives up threads before its runs get shorter than this.
constexpr int kWideRun = 3;
constexpr int kMinThreads = 8;    // These are enough to copy a cache line.
constexpr int kWideState = 64;    // This is in bytes.
constexpr int kPanelBytes = 128;  // This is a cache line.
// This is about two waves of blocks on an H100. With fewer line groups, only a block for each tile
// fills it.
constexpr i64 kSerialGroups = 1024;
// The rounding error of a serial carry grows with the number of tiles.
constexpr i64 kSerialTiles = 128;

class Planner {
 public:
  Planner(const Kernel& kernel, const View& view, const Schedule& schedule)
      : kernel_(kernel), view_(view), schedule_(schedule), rank_(int(view.dims.size())) {}

  LaunchPlan plan() && {
    plan_ = describe_view(kernel_, view_);
    grid_.storage = all_stored_with(DType::kF32)    ? Storage::kUnconverted
                    : all_stored_with(DType::kBF16) ? Storage::kBFloat16
                                                    : Storage::kMixed;
    share_regions();
    if (!fit_block()) {
      schedule_ = {schedule_.strategy};
      if (!fit_block()) throw std::invalid_argument("a tile does not fit in shared memory");
    }
    spread_runs_of_halves();
    for (int slot = 0; slot < int(buffers_.size()); ++slot) choose_copy(slot);
    choose_strategy();
    plan_.resident_blocks = kResidentBlocks;
    return std::move(plan_);
  }

 private:
  bool fit_block() {
    if (fills_warps(schedule_.threads)) return fit_block(schedule_.threads);
    if (!fit_block(kThreads)) return false;
    const bool has_runs = grid_.tile_steps == grid_.length || grid_.inner * kMinRuns <= kThreads;
    if (is_slab() && has_runs) return true;
    // A wide tile needs more threads, either to take every column or to have enough runs.
    return (fit_block(kMaxThreads) && is_slab()) || fit_block(kThreads);
  }

  bool is_slab() const { return grid_.tile_columns == grid_.inner; }

  bool fit_block(int threads) {
    grid_.threads = threads;
    while (!fit_tiles()) {
      grid_.threads /= 2;
      if (grid_.threads < (schedule_.tile ? kWarp : kMinThreads)) return false;
    }
    return true;
  }

  // Takes the longest run that fits. A short one spends most of its combines on joining the
  // threads, so for wide states it is better to have fewer of those.
  bool fit_tiles() {
    const int shortest = kernel_.signature.is_generated() && grid_.threads > 32 ? kWideRun : 1;
    const int wanted =
        std::clamp(kTileBytes / (std::max(grid_.threads, kThreads) * staged_bytes_) | 1,
                   kernel_.signature.is_generated() ? kWideRun : 1, kMaxRun);
    for (int run = schedule_.run ? schedule_.run : wanted; run > 0; --run) {
      cut_tiles(run, choose_columns(is_cut() ? std::min(run, schedule_.tile) : run));
      if (schedule_.lanes != Lanes::kAny && schedule_.lanes != lanes_of(grid_)) match_lanes(run);
      place_regions();
      const bool may_shrink = is_free() && run > shortest;
      place_results(may_shrink);
      if (plan_.shared_bytes <= (may_shrink ? kResidentBytes : kMaxSharedBytes)) return true;
      if (run <= shortest) break;
    }
    return false;
  }

  // Returns whether the schedule leaves the whole shape of a tile to the planner.
  bool is_free() const {
    return !schedule_.tile && !schedule_.threads && !schedule_.vector &&
           schedule_.lanes == Lanes::kAny;
  }

  bool is_staged(int slot) const {
    return view_.arrays[slot].type != DType::kAbsent &&
           !is_per_line(kernel_.signature.slots[slot].role);
  }

  // Returns whether there are no resets, floats are stored as `floats`, and no other step operand
  // needs a conversion.
  bool all_stored_with(DType floats) const {
    for (int slot = 0; slot < kernel_.signature.size; ++slot) {
      const Slot& declared = kernel_.signature.slots[slot];
      const DType wanted = slot == Resets::kSlot          ? DType::kAbsent
                           : declared.type == DType::kF32 ? floats
                                                          : declared.type;
      if (!is_per_line(declared.role) && view_.arrays[slot].type != wanted) return false;
    }
    return true;
  }

  // An output overwrites an input of its size, where there is one that only its own step reads.
  void share_regions() {
    const int slots = int(buffers_.size());
    std::vector<bool> taken(slots);
    for (int slot = 0; slot < slots; ++slot) {
      region_of_.push_back(slot);
      if (!is_staged(slot)) continue;
      const int bytes = buffers_[slot].element_bytes;
      for (int input = 0; buffers_[slot].is_output && input < slot; ++input) {
        const Buffer& other = buffers_[input];
        if (is_staged(input) && !other.is_output && !other.reads_next && !taken[input] &&
            other.element_bytes == bytes) {
          taken[region_of_[slot] = input] = true;
          break;
        }
      }
      if (region_of_[slot] == slot) staged_bytes_ += bytes;
      if (slot != Resets::kSlot) narrowest_ = std::min(narrowest_, std::max(bytes, 2));
    }
    staged_bytes_ = std::max(staged_bytes_, 1);
  }

  int choose_columns(int run) const {
    const int threads = grid_.threads;
    const int least = std::min(kPanelBytes / narrowest_, threads / 4);
    // Short lines take as many columns as fill the tile. Long ones leave it to the steps.
    // Either way, a tile that does not hold whole lines has two runs or more, as its tree needs.
    const i64 runs = std::bit_ceil(u64(ceil_div<i64>(grid_.length, run)));
    const i64 most =
        runs == 1 ? run / grid_.length * threads : std::max<i64>(least, threads / runs);
    if (grid_.inner <= std::max<i64>(most, 2 * least)) return int(grid_.inner);
    const i64 even = ceil_div(grid_.inner, ceil_div(grid_.inner, most));
    return int(std::min(most, round_up(even, kSectorBytes / narrowest_)));
  }

  // A tile's results leave in evenly spaced rows, which the parts of a buffer may not be.
  bool has_uneven_output() const {
    const int axis = view_.axis, end = grid_.length == 1 ? axis : axis + 1;
    for (int slot = 0; end > 0 && slot < int(buffers_.size()); ++slot) {
      if (is_staged(slot) && buffers_[slot].is_output &&
          !is_even(view_, slot, 0, end, view_.dims[end - 1].strides[slot])) {
        return true;
      }
    }
    return false;
  }

  // Returns whether the schedule's tile is shorter than a line.
  bool is_cut() const { return schedule_.tile && schedule_.tile < grid_.length; }

  void match_lanes(int run) {
    const int length = int(std::min<i64>(grid_.length, kMaxRun + 1));
    if (schedule_.lanes == Lanes::kSteps) {
      if (grid_.thread_columns >= kWarp) cut_tiles(run, kSectorBytes / narrowest_);
      if (lanes_of(grid_) == Lanes::kLines) grid_.run += 2;  // A run is then no longer whole lines.
    } else if (grid_.inner >= kWarp && grid_.threads >= 2 * kWarp) {
      cut_tiles(run, kWarp);
    } else if (length <= kMaxRun && !is_cut()) {
      cut_tiles(std::max(run / length, 1) * length, grid_.tile_columns);
      grid_.run = int(round_up(
          ceil_div(grid_.tile_lines * length, grid_.threads / grid_.thread_columns), length));
    }
  }

  void cut_tiles(int run, int columns) {
    grid_.tile_columns = columns;
    grid_.thread_columns = std::min(grid_.tile_columns, grid_.threads);
    const int runs = grid_.threads / grid_.thread_columns;
    const int rows = runs * (run / ceil_div(grid_.tile_columns, grid_.threads));
    if (is_cut() || (schedule_.tile && grid_.length > rows)) {
      grid_.tile_lines = 1;
      // No more could fit, and the sizes must not overflow.
      grid_.tile_steps = int(std::min<i64>({schedule_.tile, grid_.length, kMaxSharedBytes}));
    } else if (grid_.length <= rows) {
      grid_.tile_lines = has_uneven_output() ? 1 : int(std::min(rows / grid_.length, grid_.lines));
      grid_.tile_steps = int(grid_.length);
    } else {
      // The line is cut into equal parts, which end on sectors if they can.
      const i64 even = ceil_div(grid_.length, ceil_div<i64>(grid_.length, rows));
      grid_.tile_lines = 1;
      grid_.tile_steps = int(std::min<i64>(rows, round_up(even, grid_.tile_columns < 32 ? 32 : 1)));
    }
    // Where a warp spans several runs, an odd run puts them in different banks of shared memory.
    grid_.run = ceil_div(grid_.tile_lines * grid_.tile_steps, runs) | (grid_.thread_columns < 32);
  }

  void place_regions() {
    const i64 elements = i64(grid_.tile_lines) * grid_.tile_steps * grid_.tile_columns + kMaxShift;
    i64 end = round_up(grid_.threads * kernel_.state.bytes, 16);
    for (int slot = 0; slot < int(buffers_.size()); ++slot) {
      Buffer& buffer = buffers_[slot];
      if (!is_staged(slot)) continue;
      if (region_of_[slot] != slot) {
        buffer.shared_offset = buffers_[region_of_[slot]].shared_offset;
        continue;
      }
      const bool has_halo = buffer.reads_next && grid_.tile_steps < grid_.length;
      const i64 halo = has_halo ? round_up(grid_.tile_columns * buffer.element_bytes, 16) : 0;
      buffer.shared_offset = int(end + halo);
      end += round_up(elements * buffer.element_bytes, 16) + 2 * halo;
    }
    plan_.shared_bytes = int(std::min<i64>(end, kMaxSharedBytes + 1));
  }

  // The lines of a tile end in threads that are far apart, so their results are gathered in shared
  // memory, and leave together. Unless the tile `may_shrink`, that takes only the room that is
  // left.
  void place_results(bool may_shrink) {
    for (int slot = 0; slot < int(buffers_.size()); ++slot) {
      Buffer& buffer = buffers_[slot];
      if (!buffer.is_output || is_staged(slot) || buffer.type == DType::kAbsent) continue;
      const i64 line_bytes = grid_.inner * buffer.element_bytes;
      const bool is_dense =
          buffer.line_stride == line_bytes && is_even(view_, slot, view_.axis + 1, rank_, 1);
      const i64 end = plan_.shared_bytes + round_up(grid_.tile_lines * line_bytes, 16);
      const bool is_gathered =
          grid_.tile_lines > 1 && is_slab() && is_dense && (may_shrink || end <= kMaxSharedBytes);
      buffer.copy = is_gathered ? Copy::kResults : Copy::kNone;
      if (!is_gathered) continue;
      buffer.shared_offset = plan_.shared_bytes;
      plan_.shared_bytes = int(std::min<i64>(end, kMaxSharedBytes + 1));
    }
  }

  // A bank is 4 bytes wide, so a run of 16-bit floats should be an odd number of pairs.
  void spread_runs_of_halves() {
    if (narrowest_ != 2 || grid_.thread_columns != 1 || grid_.run < 4) return;
    Grid spread = grid_;
    spread.run = int(round_up(grid_.run - 2, 4)) + 2;
    if (lanes_of(spread) == lanes_of(grid_)) grid_.run = spread.run;
  }

  void choose_copy(int slot) {
    if (!is_staged(slot)) return;
    Buffer& buffer = buffers_[slot];
    const int axis = view_.axis, bytes = buffer.element_bytes;
    // With one step in a line, rows are evenly spaced by the lines' stride instead.
    if (grid_.length == 1 && axis > 0) buffer.step_stride = buffer.strides[axis - 1];
    buffer.even_rows =
        grid_.tile_lines == 1 || is_even(view_, slot, 0, axis + 1, buffer.step_stride / bytes);
    const bool whole_rows = (schedule_.vector != 1 || bytes % 16 == 0) &&
                            reinterpret_cast<std::uintptr_t>(buffer.data) % 16 == 0 &&
                            is_even(view_, slot, axis + 1, rank_, 1);
    const bool rows_are_words =
        whole_rows && grid_.inner * bytes % 16 == 0 && grid_.tile_columns * bytes % 16 == 0;
    if (grid_.first_step_dim < axis) {
      // In a slab a word may span rows, if they are adjacent and no word leaves its run or tile.
      const bool runs_are_words = whole_rows && is_slab() && is_even(view_, slot, axis, rank_, 1) &&
                                  view_.elements(axis, rank_) * bytes % 16 == 0 &&
                                  grid_.tile_steps * grid_.inner * bytes % 16 == 0;
      buffer.copy = rows_are_words || runs_are_words ? Copy::kGatherWords : Copy::kGatherElements;
    } else if (whole_rows && is_slab() && is_even(view_, slot, 0, rank_, 1)) {
      buffer.copy = Copy::kContiguous;
    } else {
      buffer.copy = rows_are_words ? Copy::kWords : Copy::kElements;
    }
  }

  void choose_strategy() {
    const i64 panels = ceil_div<i64>(grid_.inner, grid_.tile_columns);
    const i64 line_groups = panels * ceil_div<i64>(grid_.lines, grid_.tile_lines);
    const i64 tiles = ceil_div<i64>(grid_.length, grid_.tile_steps);
    if (line_groups * tiles > kMaxBlocks)
      throw std::invalid_argument("the scan has too many tiles for one launch");
    grid_.panels = u32(panels);
    grid_.line_groups = u32(line_groups);
    grid_.tiles = u32(tiles);

    const bool serial = tiles <= 2 || (line_groups >= kSerialGroups && tiles <= kSerialTiles);
    plan_.strategy = schedule_.strategy;
    if (plan_.strategy == Strategy::kAny)
      plan_.strategy = serial ? Strategy::kSerial : Strategy::kChained;
    if (tiles == 1) plan_.strategy = Strategy::kSerial;
    if (plan_.strategy == Strategy::kSerial) return;

    // Each sibling needs a run's thread to fetch it. A wide tile has many states, so it fetches
    // few.
    const int most = std::bit_width(u32(grid_.threads / grid_.thread_columns)) - 1;
    const int wanted = schedule_.radix_bits               ? schedule_.radix_bits
                       : kernel_.state.bytes > kWideState ? 2
                       : grid_.tile_columns <= 2          ? 5
                       : grid_.tile_columns <= 8          ? 3
                                                          : 2;
    plan_tree(kernel_, std::min(wanted, most), plan_);
  }

  const Kernel& kernel_;
  View view_;
  Schedule schedule_;
  const int rank_;
  LaunchPlan plan_{};
  Grid& grid_ = plan_.grid;
  std::vector<Buffer>& buffers_ = plan_.buffers;
  std::vector<int> region_of_;  // Each slot uses the shared memory of this slot.
  int staged_bytes_ = 0;        // One element of every region takes this much.
  int narrowest_ = 4;           // Elements of this size set a panel's width.
};

}  // namespace

LaunchPlan plan_general(const Kernel& kernel, const View& view, const Schedule& schedule) {
  return Planner(kernel, view, schedule).plan();
}

}  // namespace jaxscan::cuda
