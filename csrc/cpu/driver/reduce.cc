// A line group is a chunk of lines, with all their steps. Where groups are few, each is cut into
// pieces, whose totals meet in scratch: that is two_pass. The thread count does not set the pieces,
// so it changes no bit.
#include "cpu/driver/reduce.h"

#include <algorithm>

#include "cpu/driver/pages.h"
#include "cpu/driver/poison.h"
#include "cpu/driver/prefix_tree.h"
#include "cpu/driver/summary.h"
#include "cpu/driver/tiling.h"

namespace jaxscan::cpu {
namespace {

// With this many steps, a piece's totals are a small share of what it reads.
constexpr i64 kPieceSteps = 256;
// A task of this size is long enough to stream, and short enough to share out evenly.
constexpr i64 kTaskVectors = 32768;

struct ReductionPlan : Tiling {
  const KernelVariant& variant;
  i64 state_bytes;  // This is the size of one state for each line of a group.
  i64 piece_tiles;
  i64 pieces;  // Each line group has this many.

  ReductionPlan(const Kernel& kernel, const View& view, const VectorShape& vector_shape,
                const Schedule& schedule)
      : Tiling(view, vector_shape, cpu::tile_vectors(view, vector_shape, schedule)),
        variant(kernel.plain),
        state_bytes(whole_cache_lines(lines.chunk_size() * variant.state_bytes)) {
    piece_tiles = std::max({ceil_div(steps.chunks(), ceil_div<i64>(kMaxWorkers, lines.chunks())),
                            ceil_div(kPieceSteps, steps.chunk_size()),
                            ceil_div(kWorkerVectors, tile_vectors())});
    if (schedule.strategy == Strategy::kSerial) piece_tiles = steps.chunks();
    const i64 least_pieces = schedule.strategy == Strategy::kTwoPass ? 2 : 1;
    piece_tiles = std::min(piece_tiles, ceil_div(steps.chunks(), least_pieces));
    pieces = ceil_div(steps.chunks(), piece_tiles);
  }

  i64 tile_vectors() const { return lines.chunk_size() * steps.chunk_size(); }
  i64 all_pieces() const { return lines.chunks() * pieces; }
  i64 all_vectors() const { return all_pieces() * piece_tiles * tile_vectors(); }
  i64 scratch_bytes() const { return pieces > 1 ? kCacheLine + all_pieces() * state_bytes : 0; }
  // A worker keeps a tile's total, the total of the tiles before it, and the tree.
  i64 worker_bytes() const { return (2 + kTree.levels(piece_tiles)) * state_bytes; }

  void fold_piece(const OffsetTable& group, i64 piece, char* workspace, char* result) const {
    char *total = workspace, *prefix = workspace + state_bytes;
    const PrefixTree tree{variant, params.options, group.count, prefix + state_bytes, state_bytes};
    const i64 first = piece * piece_tiles, last = std::min(piece_tiles, steps.chunks() - first) - 1;
    for (i64 tile = 0; tile < last; ++tile) {
      variant.fold(params, group, steps.chunk(first + tile), total);
      tree.add(tile, total);
    }
    variant.fold(params, group, steps.chunk(first + last), result);
    if (last == 0) return;
    tree.fold_prefix(last, prefix);
    tree.combine(prefix, result, result);
  }
};

void check_operands(const Kernel& kernel, const View& view) {
  for (int slot = 0; slot < kernel.signature.size; ++slot) {
    const Array& array = view.arrays[slot];
    const bool whole = array.type != DType::kAbsent &&
                       size_in_bytes(array) == view.elements() * size_of(array.type);
    if (!is_output(kernel.signature.slots[slot].role) &&
        (slot == kReducedSlot ? !whole : array.type != DType::kAbsent)) {
      throw std::invalid_argument("a reduction on the CPU takes x alone, and whole");
    }
  }
}

}  // namespace

PlanSummary summarise_reduction(const Kernel& kernel, const View& view, const Schedule& schedule,
                                int threads) {
  const VectorShape vector_shape(view, kernel.lanes, schedule.lanes);
  const ReductionPlan plan(kernel, view, vector_shape, schedule);
  const Schedule planned{.strategy = plan.pieces > 1 ? Strategy::kTwoPass : Strategy::kSerial,
                         .threads = count_workers(schedule, plan.all_vectors(), threads)};
  PlanSummary summary =
      complete_summary({planned, plan.lines.chunks(), plan.steps.chunks(), plan.scratch_bytes()},
                       view, vector_shape, plan.steps.chunk_size(), false, schedule);
  if (schedule.strategy == Strategy::kChained) {
    summary.error = "a built-in reduction has no prefix to hand on, so it cannot be chained";
  }
  return summary;
}

void reduce(const Kernel& kernel, const View& view, const Options& options,
            const Schedule& schedule, const Pool& pool) {
  check_operands(kernel, view);
  ReductionPlan plan(kernel, view, VectorShape(view, kernel.lanes, schedule.lanes), schedule);
  const auto scratch = allocate_scratch(plan.scratch_bytes());
  std::vector<char*> data;
  std::vector<DType> types;
  for (const Array& array : view.arrays) {
    const bool is_result = is_output(kernel.signature.slots[data.size()].role);
    if (is_result && size_in_bytes(array) >= kLargeArray) Pages(array.data, size_in_bytes(array));
    data.push_back(static_cast<char*>(array.data));
    types.push_back(array.type);
  }
  plan.params.options = options;
  plan.params.data = data.data();
  plan.params.types = types.data();

  const i64 piece_vectors = plan.piece_tiles * plan.tile_vectors();
  const int workers = count_workers(schedule, plan.all_vectors(), pool.threads);
  // Short lines have large results, and threads should not fault on the same huge page of them.
  const i64 task_vectors =
      kTaskVectors * ceil_div<i64>(64, plan.piece_tiles * plan.steps.chunk_size());
  const i64 task_pieces = std::min(ceil_div(task_vectors, piece_vectors),
                                   ceil_div<i64>(plan.all_pieces(), 4 * workers));
  const auto memory = allocate_scratch(workers * plan.worker_bytes() + kCacheLine);
  const auto partial = [&](i64 piece) { return align(scratch.get()) + piece * plan.state_bytes; };

  std::atomic<i64> next = 0;
  run_workers(pool, workers, [&](int worker) {
    char* workspace = align(memory.get()) + worker * plan.worker_bytes();
    for (i64 first; (first = next.fetch_add(task_pieces)) < plan.all_pieces();) {
      for (i64 piece = first; piece < std::min(first + task_pieces, plan.all_pieces()); ++piece) {
        const OffsetTable group = plan.lines.chunk(piece / plan.pieces);
        plan.fold_piece(group, piece % plan.pieces, workspace,
                        plan.pieces > 1 ? partial(piece) : workspace);
        if (plan.pieces == 1) plan.variant.finish(plan.params, group, workspace);
      }
    }
  });

  for (i64 index = 0; plan.pieces > 1 && index < plan.lines.chunks(); ++index) {
    const OffsetTable group = plan.lines.chunk(index);
    const i64 first = index * plan.pieces;
    for (i64 span = 1; span < plan.pieces; span *= 2) {
      for (i64 piece = first; piece + span < first + plan.pieces; piece += 2 * span) {
        plan.variant.combine(options, partial(piece), partial(piece + span), partial(piece),
                             group.count);
      }
    }
    plan.variant.finish(plan.params, group, partial(first));
  }
}

}  // namespace jaxscan::cpu
