// This is the CPU kernel for reductions. Each lane keeps a separate total, so the loop moves
// nothing between lanes. The lanes of one line are joined once, at the end.
#pragma once

#include "cpu/kernels/cursor.h"

namespace jaxscan::cpu {
namespace {

// This is the `io` of core/operator.h for one vector of a reduction.
template <class Op>
struct FoldCursor {
  static constexpr int W = Cursor<Op>::W;

  const ReduceParams& params;
  const char* x;
  i64 index;  // This is the first lane's step while loading, and its line while storing.
  int count;
  i64 more = 0;                 // This is the part of the index that changes within the loop.
  DType type = DType::kAbsent;  // `x` is stored in this type.

  static JAXSCAN_INLINE auto splat(auto state) { return Cursor<Op>::splat(state); }

  template <class Slot>
  JAXSCAN_INLINE auto load(Slot) const {
    __builtin_prefetch(x + params.lookahead);
    if (W * sizeof(typename Slot::Type) > 64) __builtin_prefetch(x + params.lookahead + 64);
    return load_pack<Slot, W>(x, count, type);
  }

  template <class Index>
  JAXSCAN_INLINE Pack<Index, W> position(Index) const {
    return convert<Index>(Cursor<Op>::table(params.step)) + Index(index) + Index(more);
  }

  template <class Slot>
  JAXSCAN_INLINE void store(Slot, auto value) const {
    if (params.types[Slot::kSlot] == DType::kAbsent) return;
    char* to = params.data[Slot::kSlot] + index * size_of(Slot::kType);
    store_pack<Slot, W>(to, count, Slot::kType, value);
  }
};

// This says what is known of a tile, and so need not be checked for each vector.
enum class Fill {
  kRagged,
  kWhole,  // Every vector is full.
  kPlain,  // Also, x needs no conversion, and no option changes its elements.
};

// This is true if the operator's result is the step with the greatest `sort_key`.
template <class Op>
constexpr bool kSelectsStep = requires(Op op) { op.sort_key(typename Op::Widest{}); };

// A plain loop's rounding error grows with its length, so a long tile is folded in blocks.
constexpr int kFoldBlock = 16;

// Reduces one line's steps within a tile.
template <class Op, Fill kFill>
struct FoldLine {
  static constexpr int W = Cursor<Op>::W;
  static constexpr bool kWhole = kFill != Fill::kRagged;
  using Mask = Pack<bool, W>;

  const ReduceParams& params;
  const OffsetTable& steps;
  Offset line;

  JAXSCAN_INLINE FoldCursor<Op> cursor(int step) const {
    const Offset &offset = steps.table[step], base = line + steps.base;
    return {params,
            params.data[Op::X::kSlot] + base.bytes + offset.bytes,
            steps.base.index,
            kWhole ? W : params.elements[offset.edge == params.ragged_edge - base.edge],
            offset.index,
            kFill == Fill::kPlain ? Op::X::kType : params.types[Op::X::kSlot]};
  }

  JAXSCAN_INLINE Mask is_filled(const FoldCursor<Op>& io) const {
    return kWhole ? Mask(true) : Cursor<Op>::table(params.lane) < io.count;
  }

  JAXSCAN_INLINE StateOf<Op> fold(const Op& op) const {
    const auto load = [&](int step) {
      const auto io = cursor(step);
      return kWhole ? op.load(io) : select(is_filled(io), op.load(io), op.identity(io));
    };
    // Four streams keep more reads in flight than one, and one combine in four waits for the last.
    const int quarter = steps.count / 4;
    const auto load_four = [&](int step) {
      const auto pair = op.combine(load(step), load(step + quarter));
      return op.combine(pair, op.combine(load(step + 2 * quarter), load(step + 3 * quarter)));
    };
    auto total = quarter > 0 ? StateOf<Op>{} : load(0);
    for (int first = 0; first < quarter; first += kFoldBlock) {
      const int end = min_of(first + kFoldBlock, quarter);
      auto block = load_four(first);
      JAXSCAN_UNROLLED
      for (int step = first + 1; step < end; ++step) block = op.combine(block, load_four(step));
      total = first > 0 ? op.combine(total, block) : block;
    }
    for (int step = max_of(4 * quarter, 1); step < steps.count; ++step) {
      total = op.combine(total, load(step));
    }
    return total;
  }

  // Finds the same total as `fold`. A lane meets its steps in order, so one comparison of sort keys
  // decides, and only the winner needs a state. NaNs never win here: it returns false if one may
  // have to.
  template <bool kTiesFirst>
  JAXSCAN_INLINE bool search(const Op& op, StateOf<Op>& total) const {
    using Index = typename Op::Ranks::Bits;
    // It is (sort key, offset).
    using Candidate = Pair<Pack<typename Op::Widest, W>, Pack<Index, W>>;
    const auto prefer = [](Candidate& best, const Candidate& later, Mask allowed) {
      const Mask wins = kTiesFirst ? later.first > best.first : later.first >= best.first;
      best = select(wins & allowed, later, best);
    };
    Mask has_nan = false;
    const auto visit = [&](Candidate& best, int step) {
      const auto io = cursor(step);
      const auto key = op.sort_key(op.term(io));
      has_nan = has_nan | (key != key);
      prefer(best, {key, Index(io.more)}, is_filled(io));
    };

    // Two streams halve the chain of comparisons, and more would not fit in the registers. A lane
    // that takes no step is left with step 0, which is the first of its equals.
    const auto start = cursor(0);
    const auto least = start.splat(Op::least_sort_key());
    const int half = steps.count / 2;
    Candidate best{least, Index(0)}, later = best;
    JAXSCAN_UNROLLED
    for (int step = 0; step < half; ++step) {
      visit(best, step);
      visit(later, half + step);
    }
    if (steps.count % 2) visit(later, steps.count - 1);
    // If `later` has taken nothing, it must not win a tie for last.
    prefer(best, later, Mask(kTiesFirst || half == 0) | (later.second != Index(0)));

    const auto [key, offset] = best;
    total =
        op.state(op.sort_key(key), reinterpret<typename Op::Int>(start.position(Index{}) + offset));
    total = select(is_filled(start), total, op.identity(start));
    return !any(has_nan) || (op.options.ignore_nan && !any(has_nan & (key == least)));
  }
};

// Several loops need this on rare occasions, so it is kept out of line.
template <class Op>
__attribute__((flatten, noinline)) void fold_line(const ReduceParams& params,
                                                  const OffsetTable& steps, Offset line,
                                                  StateOf<Op>& total) {
  total = FoldLine<Op, Fill::kRagged>{params, steps, line}.fold(Op{params.options});
}

template <class Op, Fill kFill>
JAXSCAN_INLINE void fold_lines(const ReduceParams& params, const OffsetTable& lines,
                               const OffsetTable& steps, StateOf<Op>* __restrict totals) {
  Op op{params.options};
  if (kFill == Fill::kPlain) op.options.magnitude = false;
  if (kFill == Fill::kPlain && !kSelectsStep<Op>) op.options.ignore_nan = false;
  for (int i = 0; i < lines.count; ++i) {
    const FoldLine<Op, kFill> line{params, steps, lines.base + lines.table[i]};
    if constexpr (kSelectsStep<Op>) {
      const bool found = op.options.ties_first ? line.template search<true>(op, totals[i])
                                               : line.template search<false>(op, totals[i]);
      if (!found) [[unlikely]]
        fold_line<Op>(params, steps, line.line, totals[i]);
    } else {
      totals[i] = line.fold(op);
    }
  }
}

template <class Op>
__attribute__((flatten)) void fold_tile(const ReduceParams& params, const OffsetTable& lines,
                                        const OffsetTable& steps, void* totals) {
  const auto last_edge = [](const OffsetTable& offsets) {
    return offsets.base.edge + offsets.table[offsets.count - 1].edge;
  };
  auto* states = static_cast<StateOf<Op>*>(totals);
  if (params.elements[0] != Cursor<Op>::W ||
      last_edge(lines) + last_edge(steps) == params.ragged_edge) {
    return fold_lines<Op, Fill::kRagged>(params, lines, steps, states);
  }
  // The plain loop is built only where the checks would cost as much as the work.
  if constexpr (kSelectsStep<Op> || sizeof(StateOf<Op>) == kVectorBytes) {
    if (params.types[Op::X::kSlot] == Op::X::kType && !params.options.magnitude &&
        (kSelectsStep<Op> || !params.options.ignore_nan)) {
      return fold_lines<Op, Fill::kPlain>(params, lines, steps, states);
    }
  }
  fold_lines<Op, Fill::kWhole>(params, lines, steps, states);
}

template <class Op>
__attribute__((flatten)) void finish_lines(const ReduceParams& params, const OffsetTable& lines,
                                           const void* totals) {
  const Op op{params.options};
  for (int line = 0; line < lines.count; ++line) {
    auto total = static_cast<const StateOf<Op>*>(totals)[line];
    for (int round = 0; round < params.rounds; ++round) {
      const auto partner = Cursor<Op>::table(params.partners[round]);
      total = select(partner < 0, total, op.combine(total, permute(total, partner)));
    }
    const Offset offset = lines.base + lines.table[line];
    const FoldCursor<Op> io{params, nullptr, offset.index,
                            params.lines[offset.edge == params.ragged_edge]};
    op.store_final(io, permute(total, Cursor<Op>::table(params.leaders)));
  }
}

}  // namespace
}  // namespace jaxscan::cpu
