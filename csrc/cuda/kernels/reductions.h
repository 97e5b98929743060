// These kernels are for reductions that commute. Each thread folds its own share of a line straight
// from global memory, and the threads join once, at the end, with one barrier.
#pragma once

#include "cuda/block/shared_states.h"
#include "cuda/grid/warp_lookback.h"
#include "cuda/thread/fold.h"
#include "cuda/warp/panel.h"

namespace jaxscan::cuda {

// A thread's share is words of kGrain steps, which start kJump steps apart.
template <class Op, int kGrain, int kJump, bool kIsRow>
struct Share {
  using State = StateOf<Op>;

  const Op& op;
  Arrays arrays;
  i64 line;
  i64 column;
  // The threads share this part of the line, and count their steps from its start.
  i64 origin = 0;
  int length = int(arrays.grid.length);

  // Folds the words from this step on, with up to kWords loads in flight.
  template <int kWords>
  JAXSCAN_DEVICE State fold(int step) const {
    Run<Op, 1, 1> nothing{arrays, column};
    const RunCursor<Run<Op, 1, 1>> io{nothing, {line}, 0, 0};
    Accumulator<State, kBlockSteps<Op>> sum{op.identity(io)};
    int words = int(ceil_div<u32>(u32(max_of(length - step, 0)), kJump));
    JAXSCAN_UNROLL(1)
    for (; words >= kWords; words -= kWords, step += kWords * kJump) {
      sum.add(op, fold_words<kWords>(step));
    }
    return words > 0 ? op.combine(sum.total, fold_rest<kWords - 1>(step, words)) : sum.total;
  }

  // Joins a line's initial state to the total of its steps, and stores the result.
  JAXSCAN_DEVICE void finish(State total) const {
    Run<Op, 1, 1> nothing{arrays, column};
    const RunCursor<Run<Op, 1, 1>> io{nothing, {line}, 0, 0};
    if (io.has(typename Op::Initial{})) total = op.combine(op.load_initial(io), total);
    op.store_final(io, total);
  }

 private:
  // Folds from 1 to kMost words, in pieces whose sizes are powers of two.
  template <int kMost, int kPiece = 32>
  JAXSCAN_DEVICE State fold_rest(int step, int words) const {
    if constexpr (kPiece == 1) {
      return fold_words<1>(step);
    } else if constexpr (kPiece > kMost) {
      return fold_rest<kMost, kPiece / 2>(step, words);
    } else {
      const bool takes = words >= kPiece;
      State total{};
      if (takes) total = fold_words<kPiece>(step);
      if (words == kPiece) return total;
      const State rest =
          fold_rest<kMost, kPiece / 2>(step + takes * kPiece * kJump, words % kPiece);
      return takes ? op.combine(total, rest) : rest;
    }
  }

  template <int kWords>
  JAXSCAN_DEVICE State fold_words(int first_step) const {
    const i64 step = origin + first_step;
    using WordsRun = Run<Op, kWords * kGrain, 1>;
    WordsRun run{arrays, column};
    arrays.for_each_varying<Op, Role::kInput>([&](auto slot, auto bits) {
      const int stride = kIsRow ? sizeof(bits) : arrays.format(slot).step_stride;
      const char* first = arrays.address(slot, line, column) + step * stride;
      JAXSCAN_UNROLL(kWords)
      for (int word = 0; word < kWords; ++word) {
        const auto loaded =
            load_aligned<Stored<decltype(bits), kGrain>>(first + i64(stride) * (word * kJump));
        repeat<kGrain>(
            [&](int i) { run.elements[slot][word * kGrain + i] = arrays.hold(slot, loaded, i); });
      }
    });
    return fold_run<kWords * kGrain>(op, [&](int i) {
      return RunCursor<WordsRun>{run, {line, step + (i / kGrain * kJump + i % kGrain)}, i, 0};
    });
  }
};

// This is the family for row reductions. Each warp takes a row.
template <class Op, class Shape>
struct RowReductions : Shape {
  using Shape::kGrain, Shape::kWarps;
  using RowShare = Share<decltype(Op::op), kGrain, kWarp * kGrain, true>;
  static constexpr int kSlots = Op::Operands::kSize;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    const Op op{arrays.options()};
    const SharedStates<StateOf<Op>> shared{grid};
    const int warp = warp_index();
    const i64 first_line = i64(block_index()) * kWarps;
    if (first_line + warp < grid.lines) {
      const RowShare share{op.op, arrays, first_line + warp, 0};
      const auto own = share.template fold<Shape::kSteps / kGrain>(lane_index() * kGrain);
      const LaneScan<StateOf<Op>> lanes(op, {false, own});
      if (lane_index() == kWarp - 1) shared.put(warp, lanes.own(), false);
    }
    barrier();  // The rows' totals are written. Neighbouring threads then store their results.
    if (thread_index() < kWarps && first_line + thread_index() < grid.lines) {
      const RowShare share{op.op, arrays, first_line + thread_index(), 0};
      share.finish(shared.get(thread_index(), false).second);
    }
  }
};

// The warps of a block take a panel's steps in turn.
template <class Op, class Shape>
struct PanelShare : Share<decltype(Op::op), 1, Shape::kWarps, false> {
  // Returns the total of all the warps' shares, in the first warp only.
  JAXSCAN_DEVICE auto fold_block() const {
    const SharedStates<StateOf<Op>> shared{this->arrays.grid};
    const int warp = warp_index();
    auto total = this->template fold<Shape::kSteps>(warp);
    shared.put(thread_index(), {false, total}, false);
    barrier();  // The warps' totals are written.
    if (warp > 0) return total;
    JAXSCAN_UNROLL(Shape::kWarps)
    for (int other = 1; other < Shape::kWarps; ++other) {
      total = this->op.combine(total, shared.get(other * kWarp + lane_index(), false).second);
    }
    return total;
  }
};

// The family for panels runs this in place of SerialPanels.
template <class Op, class Shape>
struct PanelReductions : Shape {
  static constexpr int kSlots = Op::Operands::kSize;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    const Op op{arrays.options()};
    const Panel<Op, 1> panel(arrays, block_index());
    const PanelShare<Op, Shape> share{{op.op, arrays, panel.line, panel.column}};
    const auto total = share.fold_block();
    if (warp_index() == 0 && panel.has_column) share.finish(total);
  }
};

// The family for panels runs this in place of ChainedPanels. A thread keeps no elements, so a tile
// can be several runs long, and there are fewer totals to publish.
template <class Op, class Shape>
struct ChainedPanelReductions : Shape {
  using Shape::kWarps;
  static constexpr int kSlots = Op::Operands::kSize;

  static JAXSCAN_DEVICE void run(const Grid& grid, const Buffers<kSlots>& buffers) {
    const Arrays arrays{grid, buffers.slots};
    const Op op{arrays.options()};
    const Task task(grid, true);
    const Panel<Op, 1> panel(arrays, task.line_group);
    const i64 origin = i64(task.tile) * grid.tile_steps;
    const int length = int(min_of<i64>(grid.length - origin, grid.tile_steps));
    const PanelShare<Op, Shape> share{{op.op, arrays, panel.line, panel.column, origin, length}};
    Prefix<StateOf<Op>> total{{false, share.fold_block()}, true};
    const WarpLookback<Op, kWarps, 1, true> lookback{op, grid, task, kWarps * kWarp};
    lookback.exchange(warp_index(), {{total.state}});
    if (!lookback.is_wanted()) return;
    barrier();  // The folds are written.
    if (warp_index() > 0 || !panel.has_column) return;
    lookback.prepend_tiles(total, 0, false);
    share.finish(total.state.second);
  }
};

}  // namespace jaxscan::cuda
