// Chooses a family of kernels for a view, and plans the instance of it that runs.
//
// The thresholds between the families follow from an H100's sizes, and have not been timed. The
// benchmark's part `families` times each row on every family that takes it.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

#include "cuda/host/plan.h"

namespace jaxscan::cuda {
namespace {

// A smaller call takes a few microseconds on any kernel, which is not worth compiling an instance.
constexpr i64 kMinElements = 1 << 20;
// With this many lines, a warp for each gives every multiprocessor of an H100 about 16.
constexpr i64 kManyLines = 2048;
// With this many panels, a block for each gives every multiprocessor about two.
constexpr i64 kManyPanels = 256;
// The rounding error of a serial carry grows with the number of tiles.
constexpr i64 kSerialTiles = 256;
constexpr i64 kMinPanelSteps = 16;
constexpr i64 kMinReducedSteps = 512;  // A shorter row does not fill a warp's loads.
// A kernel that takes a whole line counts its steps in an int.
constexpr i64 kMaxSerialSteps = 1 << 30;

constexpr int kMaxStateBytes = 32;  // A slab's columns have this much state between them.
// A run's elements and states take about this many bytes of registers. With more, the built-in
// operators spill.
constexpr int kRowRunBytes = 350;
constexpr int kPanelRunBytes = 320;
constexpr int kSingleRunBytes = 240;
// Those sizes are for this many threads on a multiprocessor. With the smaller number, each has 168
// registers in place of 128, which is room for a run that is half as long again.
constexpr int kUsualThreads = 512;
constexpr int kFewerThreads = 384;
constexpr int kReducedWords = 8;  // A thread of a reduction has this many loads in flight.
constexpr int kReducedRuns = 8;   // In a chained panel it takes up to this many runs.
constexpr int kPackedTiles = 8;   // A warp takes short lines until they fill this many tiles,
constexpr int kPackedResultBytes = 4096;  // or until their results take this much.
// An H100's multiprocessor has this much shared memory. CUDA takes 1 KiB of it for each block.
constexpr int kMultiprocessorBytes = 228 << 10;

class FamilyPlanner {
 public:
  FamilyPlanner(const Kernel& kernel, const View& view, const Options& options,
                const Schedule& schedule)
      : kernel_(kernel), view_(view), options_(options), schedule_(schedule) {}

  LaunchPlan plan() && {
    plan_ = describe_view(kernel_, view_);
    for (int slot = 0; slot < int(buffers_.size()); ++slot) {
      if (buffers_[slot].step_stride != 0) {
        varying_.push_back(slot);
      } else {
        buffers_[slot].word_bytes = 0;
      }
    }
    const char* refusal = check_arrays();
    const Family asked = schedule_.family;
    if (!refusal) refusal = plan_tiles(asked == Family::kAny ? choose() : asked);
    if (refusal) return {.refusal = refusal};
    name_instance();
    return std::move(plan_);
  }

 private:
  int state_bytes() const { return 4 * kernel_.state.pieces; }
  bool has_resets() const { return buffers_[Resets::kSlot].type != DType::kAbsent; }
  bool folds_freely() const { return kernel_.commutes && !has_resets(); }

  // Before the arrays exist, a buffer is taken to start on 16 bytes, as all of XLA's do.
  u64 address(int slot) const {
    const Array& array = view_.arrays[slot];
    return array.data ? reinterpret_cast<std::uintptr_t>(array.data) : array.offset;
  }

  // The checks and plans below return why a family cannot take the call, or null if it can.
  const char* check_arrays() const {
    if (state_bytes() > kMaxStateBytes || !kernel_.is_inlined) {
      return "it takes only a short combine, with a state of up to 32 bytes";
    }
    if (grid_.length == 1 || varying_.empty()) return "it needs arrays with several steps";
    if (grid_.first_step_dim < view_.axis) return "it reduces only axes that are neighbours";
    for (int slot = 0; slot < int(buffers_.size()); ++slot) {
      const Buffer& buffer = buffers_[slot];
      if (buffer.line_stride == kUneven || buffer.column_stride == kUneven) {
        return "it needs each array's lines to be evenly spaced";
      }
      if (address(slot) % widest_word(buffer.element_bytes) != 0) return "an array is misaligned";
    }
    return nullptr;
  }

  Family choose() const {
    if (view_.elements() < kMinElements) return Family::kGeneral;
    if (4 * grid_.inner >= 3 * round_up(grid_.inner, kWarp)) {  // Most lanes have a column.
      return grid_.length >= kMinPanelSteps ? Family::kPanels : Family::kGeneral;
    }
    if (check_slab()) return Family::kGeneral;
    const int warp_steps = kWarp * slab_run(run_elements(true));
    const i64 tiles = ceil_div<i64>(grid_.length, warp_steps);
    // A line that would fill less than half of a block's tile is better left to one warp.
    if (tiles > (grid_.lines >= kManyLines ? kSerialTiles : 4)) return Family::kLongLines;
    const bool reduces = folds_freely() && grid_.inner == 1 && grid_.length >= kMinReducedSteps;
    if (reduces) return Family::kRowReductions;
    // Short lines that cannot be packed would leave most lanes idle.
    return 2 * grid_.length < warp_steps && !can_pack() ? Family::kGeneral : Family::kRows;
  }

  const char* plan_tiles(Family family) {
    plan_.family = family;
    plan_.strategy = Strategy::kSerial;
    grid_.tile_lines = grid_.panels = 1;
    const char* refusal = family == Family::kRows            ? plan_rows()
                          : family == Family::kRowReductions ? plan_row_reductions()
                          : family == Family::kPanels        ? plan_panels()
                          : family == Family::kLongLines     ? plan_long_lines()
                                                             : "the general kernel suits it best";
    if (refusal) return refusal;
    if (plan_.strategy == Strategy::kSerial && grid_.length >= kMaxSerialSteps) {
      return "a line is too long for one block";
    }
    if (plan_.shared_bytes > kMaxSharedBytes) return "a tile does not fit in shared memory";
    const bool is_serial = plan_.strategy == Strategy::kSerial;
    if (line_groups_ * (is_serial ? 1 : tiles()) > kMaxBlocks) return "there are too many tiles";
    grid_.line_groups = u32(line_groups_);
    const int by_memory = kMultiprocessorBytes / int(round_up(plan_.shared_bytes + 1024, 128));
    plan_.resident_blocks =
        std::clamp(resident_threads_ / grid_.threads, 1, std::min(by_memory, 16));
    return nullptr;
  }

  // Sets the block. `resident_threads` of a multiprocessor share its 65,536 registers.
  void set_block(const char* kernel, int warps, int resident_threads) {
    kernel_name_ = kernel;
    warps_ = fills_warps(schedule_.threads) ? int(std::bit_floor(u32(schedule_.threads / kWarp)))
                                            : warps;
    grid_.threads = warps_ * kWarp;
    resident_threads_ = resident_threads;
  }

  // Cuts a line into tiles of `runs` runs. The schedule may make a run shorter than `run`.
  void cut_tiles(int runs, int run, int unit = 1) {
    grid_.run = schedule_.tile ? std::clamp(schedule_.tile / runs / unit * unit, unit, run) : run;
    grid_.tile_steps = runs * grid_.run;
    grid_.tiles = u32(tiles());
  }

  i64 tiles() const { return ceil_div<i64>(grid_.tile_lines * grid_.length, grid_.tile_steps); }

  void set_shared_memory(int states, int warp_bytes) {
    grid_.shared_states = states;
    grid_.warp_bytes = warp_bytes;
    plan_.shared_bytes = end_of_states(states, state_bytes()) + warps_ * warp_bytes;
  }

  // Returns how many elements a thread has registers for. Only in a slab do narrow elements
  // share one.
  int run_elements(bool is_slab) const {
    int bytes = state_bytes();
    for (int slot : varying_) {
      bytes +=
          is_slab ? buffers_[slot].element_bytes : std::max(kernel_.signature.slots[slot].bytes, 4);
    }
    return std::max((is_slab ? kRowRunBytes : kPanelRunBytes) / bytes, 1);
  }

  // This is the same for a thread that takes only one run. Nothing is on its way in or out
  // meanwhile, so the states replace the inputs, and the results replace the states.
  int single_run_elements() const {
    int inputs = 0, outputs = 0;
    for (int slot : varying_) {
      (buffers_[slot].is_output ? outputs : inputs) += kernel_.signature.slots[slot].bytes;
    }
    return std::max(kSingleRunBytes / std::max({state_bytes(), inputs, outputs}), 1);
  }

  const char* check_slab() const {
    if (grid_.inner * state_bytes() > kMaxStateBytes) {
      return "its lines may lie side by side only if their states take up to 32 bytes in all";
    }
    for (int slot : varying_) {
      const Buffer& buffer = buffers_[slot];
      if (buffer.step_stride != grid_.inner * buffer.element_bytes ||
          (grid_.inner > 1 && buffer.column_stride != buffer.element_bytes)) {
        return "it needs the steps of each array to be contiguous";
      }
    }
    return nullptr;
  }

  // Returns the fewest steps that fill whole words of the array with the widest ones. In a scan a
  // 16-bit float counts as the float that it becomes, or the choice of runs would be too coarse.
  int slab_unit() const {
    int word = kernel_.commutes ? 2 : 4;
    for (int slot : varying_) {
      const int bytes =
          kernel_.commutes ? buffers_[slot].element_bytes : kernel_.signature.slots[slot].bytes;
      word = std::max(word, widest_word(grid_.inner * bytes));
    }
    return 16 / word;
  }

  // A run is an odd number of words, which puts the lanes in different banks of shared memory.
  int slab_run(int elements) const {
    return (elements / int(grid_.inner) / slab_unit() | 1) * slab_unit();
  }

  // Gives each array with this role its part of a warp's shared memory, and returns their end.
  int place_slab(Role role, int start) {
    for (int slot = 0; slot < int(buffers_.size()); ++slot) {
      Buffer& buffer = buffers_[slot];
      if (kernel_.signature.slots[slot].role != role) continue;
      const i64 line_bytes = grid_.inner * buffer.element_bytes;
      buffer.shared_offset = start;
      start += int(is_per_line(role) ? round_up(grid_.tile_lines * line_bytes, 16)
                                     : kWarp * grid_.run * buffer.step_stride);
      if (buffer.step_stride == 0) continue;
      const i64 slab_stride =
          grid_.lines > grid_.tile_lines ? grid_.tile_lines * buffer.line_stride : 0;
      buffer.word_bytes = u8(widest_word(address(slot) | slab_stride));
    }
    return start;
  }

  // Takes the longest run whose tiles fit in shared memory. `place()` sets that for the tiles.
  void fit_slab(int runs, int elements, auto place) {
    grid_.tile_columns = int(grid_.inner);
    if (resident_threads_ == kFewerThreads) elements += elements / 2;
    for (int run = slab_run(elements), unit = slab_unit(); run > 0; run -= 2 * unit) {
      grid_.tile_lines = 1;
      cut_tiles(runs, run, unit);
      place();
      if (plan_.shared_bytes <= kMaxSharedBytes) return;
    }
  }

  bool can_pack() const {
    return grid_.lines > 1 && std::ranges::all_of(varying_, [&](int slot) {
             return buffers_[slot].line_stride == grid_.length * buffers_[slot].step_stride;
           });
  }

  // Returns the number of lines for a warp. It has one, unless that would leave many lanes idle.
  int packed_lines() const {
    const i64 length = grid_.length, tile = grid_.tile_steps;
    if (!can_pack() || 8 * round_up(length, tile) <= 9 * length) return 1;
    i64 result_bytes = 1, aligned = 1;
    for (const Buffer& buffer : buffers_) {
      if (buffer.step_stride != 0) {
        aligned = std::max(aligned, kSectorBytes / std::gcd<i64>(buffer.line_stride, kSectorBytes));
      } else if (buffer.is_output) {
        result_bytes += grid_.inner * buffer.element_bytes;
      }
    }
    // A warp takes several tiles only if that leaves enough warps.
    const i64 most = std::min(kPackedResultBytes / result_bytes, grid_.lines);
    const i64 tiles = std::min(grid_.lines / kManyLines, most) * length / tile;
    const i64 lines = std::min(std::clamp<i64>(tiles, 1, kPackedTiles) * tile / length, most);
    // If it can, every slab starts on a sector, and so do its results. That is worth more tiles.
    const bool aligns = aligned <= most && aligned * length <= kPackedTiles * tile;
    const i64 multiple = lines >= 4 * kSectorBytes ? kSectorBytes : aligns ? aligned : 1;
    return int(std::max(lines / multiple * multiple, multiple));
  }

  const char* plan_rows() {
    if (const char* refusal = check_slab()) return refusal;
    // Where little moves for each combine, saving instructions matters more than having warps.
    i64 step_bytes = 0;
    for (int slot : varying_) step_bytes += buffers_[slot].element_bytes;
    set_block("Rows", 4, state_bytes() >= 2 * step_bytes ? kFewerThreads : kUsualThreads);
    fit_slab(kWarp, run_elements(true), [&] {
      grid_.tile_lines = packed_lines();
      // The next tile arrives while this one's results leave, so they cannot share memory.
      const int end = place_slab(Role::kOutput, place_slab(Role::kInput, 0));
      set_shared_memory(0, grid_.tile_lines > 1 ? place_slab(Role::kLineOutput, end) : end);
    });
    if (grid_.tile_lines > 1) {
      kernel_name_ = "PackedRows";
      grain_ = int(std::gcd<i64>(grid_.length, slab_unit()));
    }
    grid_.tiles = u32(tiles());
    line_groups_ = ceil_div<i64>(grid_.lines, grid_.tile_lines * warps_);
    return nullptr;
  }

  const char* plan_long_lines() {
    if (const char* refusal = check_slab()) return refusal;
    // With a wide state the usual block has room only for short runs, which cost more for each
    // step.
    const bool is_wide = grid_.inner * state_bytes() > 16;
    set_block("LongLines", is_wide ? 4 : 8, is_wide ? kFewerThreads : kUsualThreads);
    const Tree tree{schedule_.radix_bits ? schedule_.radix_bits : 5};
    fit_slab(grid_.threads, single_run_elements(), [&] {
      set_shared_memory((2 * warps_ + tree.levels(tiles())) * int(grid_.inner),
                        std::max(place_slab(Role::kInput, 0), place_slab(Role::kOutput, 0)));
    });
    if (tiles() > 1) plan_.strategy = Strategy::kChained;
    grid_.line_groups = u32(line_groups_ = grid_.lines);
    plan_tree(kernel_, tree.radix_bits, plan_);
    return nullptr;
  }

  const char* plan_row_reductions() {
    if (!folds_freely() || grid_.inner > 1) {
      return "it takes only built-in reductions of the last axes";
    }
    const int slot = varying_.front();  // A built-in reduction has one such array.
    const Buffer& x = buffers_[slot];
    grain_ =
        widest_word(address(slot) | x.line_stride | grid_.length * x.step_stride) / x.element_bytes;
    set_block("RowReductions", 8, 768);
    cut_tiles(kWarp, kReducedWords * grain_, grain_);
    buffers_[slot].word_bytes = u8(grain_ * x.element_bytes);
    grid_.tile_columns = 1;
    set_shared_memory(warps_, 0);
    line_groups_ = ceil_div<i64>(grid_.lines, warps_);
    return nullptr;
  }

  const char* plan_panels() {
    for (int slot : varying_) {
      if (buffers_[slot].step_stride > INT32_MAX) return "a step's elements are too far apart";
    }
    // A short line has fewer warps, and shorter runs.
    const int longest = std::max(run_elements(false) / 2 * 2, 2);
    const int warps =
        int(std::bit_ceil(u64(std::min<i64>(ceil_div<i64>(grid_.length, longest), 8))));
    set_block("SerialPanels", warps, kUsualThreads);
    cut_tiles(warps_, schedule_.tile
                          ? longest
                          : int(std::min<i64>(longest, ceil_div<i64>(grid_.length, warps_))));
    grid_.tile_columns = kWarp;
    grid_.panels = u32(ceil_div<i64>(grid_.inner, kWarp));
    line_groups_ = grid_.lines * ceil_div<i64>(grid_.inner, kWarp);
    grid_.line_groups = u32(line_groups_);

    const bool is_filled = line_groups_ >= kManyPanels && tiles() <= kSerialTiles;
    const bool chains = schedule_.strategy == Strategy::kAny
                            ? tiles() > 2 && !is_filled
                            : schedule_.strategy == Strategy::kChained;
    if (chains && tiles() > 1) {
      kernel_name_ = folds_freely() ? "ChainedPanelReductions" : "ChainedPanels";
      if (folds_freely()) lengthen_tiles();
      plan_.strategy = Strategy::kChained;
      plan_tree(kernel_, schedule_.radix_bits == 1 ? 1 : std::countr_zero(u32(kPanelRadix)), plan_);
      set_shared_memory((warps_ + grid_.levels) * kWarp, 0);
    } else if (folds_freely()) {
      kernel_name_ = "PanelReductions";
      set_shared_memory(warps_ * kWarp, 0);
    } else {
      set_shared_memory(2 * warps_ * kWarp, 0);
    }
    return nullptr;
  }

  // Gives a thread of a chained reduction several runs. It gets more if that leaves enough blocks.
  void lengthen_tiles() {
    i64 runs = std::clamp<i64>(line_groups_ * tiles() / (4 * kManyPanels), 2, kReducedRuns);
    if (schedule_.tile) runs = std::clamp<i64>(schedule_.tile / grid_.tile_steps, 1, runs);
    grid_.tile_steps *= int(std::min(runs, tiles() - 1));
    grid_.tiles = u32(tiles());
  }

  // thread/arrays.h reads these macros.
  void name_instance() {
    const auto listed = [](std::initializer_list<int> values) {
      std::string text;
      for (int value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
      return text;
    };
    const bool is_panel = plan_.family == Family::kPanels;
    std::string formats;
    for (const Buffer& buffer : buffers_) {
      const int stride = is_panel ? int(buffer.step_stride) : 0;
      formats.append("{")
          .append(listed({int(buffer.type), buffer.word_bytes, stride}))
          .append("},");
    }
    const int columns = is_panel ? 1 : grid_.tile_columns;
#define JAXSCAN_VALUE(name) options_.name,
    plan_.instance = "#define JAXSCAN_FAMILY " + kernel_name_ + "\n#define JAXSCAN_SHAPE " +
                     listed({warps_, plan_.resident_blocks, grid_.run, columns, grain_}) +
                     "\n#define JAXSCAN_FORMATS " + formats + "\n#define JAXSCAN_OPTION_VALUES " +
                     listed({JAXSCAN_OPTIONS(JAXSCAN_VALUE)}) + "\n";
#undef JAXSCAN_VALUE
  }

  const Kernel& kernel_;
  View view_;
  const Options& options_;
  const Schedule& schedule_;
  LaunchPlan plan_{};
  Grid& grid_ = plan_.grid;
  std::vector<Buffer>& buffers_ = plan_.buffers;
  std::vector<int> varying_;  // These slots have an array with an element for each step.
  std::string kernel_name_;   // It is a template in cuda/kernels.
  int warps_ = 0;
  int grain_ = 1;  // This becomes `Shape::kGrain` (thread/arrays.h).
  int resident_threads_ = 0;
  i64 line_groups_ = 0;
};

}  // namespace

LaunchPlan plan_family(const Kernel& kernel, const View& view, const Options& options,
                       const Schedule& schedule) {
  return FamilyPlanner(kernel, view, options, schedule).plan();
}

}  // namespace jaxscan::cuda
