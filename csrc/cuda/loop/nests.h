// Runs the loop nests of one problem's step on a CUDA block. cpu/loop/nests.h has the same names,
// and describes them. Here a vector is one column, and neighbouring threads take neighbouring ones.
// Each nest ends with a barrier.
#pragma once

#include "core/loop/partial_sums.h"
#include "cuda/loop/box.h"
#include "cuda/warp/lanes.h"

namespace jaxscan::cuda {

using Columns = int;

template <class T>
JAXSCAN_DEVICE T first_lane(T value) {
  return value;
}

template <int kStride, class T>
JAXSCAN_DEVICE T gather(const T* row, Columns at, i32 offset) {
  return row[at * kStride + offset];
}

template <int kSpan, class T>
JAXSCAN_DEVICE T pick(const T* row, Columns, i32 offset) {
  return row[offset];
}

template <int kStride, class T>
JAXSCAN_DEVICE void scatter(T* row, Columns at, i32 offset, T value) {
  row[at * kStride + offset] = value;
}

template <int kStride, class T>
JAXSCAN_DEVICE T load(const T* row, Columns at) {
  return row[at * kStride];
}

template <int kStride, bool kIsPadded, class T>
JAXSCAN_DEVICE void store(T* row, Columns at, T value) {
  row[at * kStride] = value;
}

template <class T>
JAXSCAN_DEVICE T tame(T value, Columns) {
  return value;
}

// Calls `body(index)` for this thread's share of the indices below `count`.
JAXSCAN_DEVICE void share_out(u32 count, auto body) {
  JAXSCAN_UNROLL(1)
  for (u32 index = thread_index(); index < count; index += JAXSCAN_THREADS) body(index);
}

template <int kBatch, int kRows, int kColumns>
JAXSCAN_DEVICE void for_each(auto body) {
  share_out(kBatch * kRows * kColumns, [&](u32 index) {
    body(kBatch == 1 ? 0 : index / (kRows * kColumns), index / kColumns % kRows, index % kColumns);
  });
  sync_block();
}

// A thread takes a column of several rows, which then share their loads, if that leaves none idle.
template <int kBatch, int kRows, int kColumns, int kTerms, int kTotals, int kPartials, int kInner,
          class Total>
JAXSCAN_DEVICE void fold(Total identity, auto add, auto merge, auto finish) {
  constexpr int kChains = max_of(kPartials, 1);
  constexpr int kShare = kBatch * kRows * kColumns / JAXSCAN_THREADS;
  constexpr int kMaxTall = min_of(min_of(kTotals, 4), 32 / kChains);
  constexpr int kTall = max_of(min_of(min_of(kShare, kRows), kMaxTall), 1);
  for_each<kBatch, ceil_div(kRows, kTall), kColumns>([&](int matrix, int block, Columns at) {
    const int top = block * kTall;
    Total totals[kChains * kTall];
    repeat<kChains * kTall>([&](int i) { totals[i] = identity; });
    JAXSCAN_UNROLL(1)
    for (int outer = 0; outer < kTerms; outer += kInner) {
      JAXSCAN_UNROLL((kTotals > 4 ? max_of(4 / kChains, 1) : 1))
      for (int first = 0; first < kInner; first += kChains) {
        repeat<kChains * kTall>([&](int i) {
          const int inner = first + i / kTall, row = top + i % kTall;
          if (kInner % kChains != 0 && inner >= kInner) return;
          totals[i] = add(matrix, kRows % kTall == 0 ? row : min_of(row, kRows - 1), at,
                          outer + inner, totals[i]);
        });
      }
    }
    merge_halves<kChains, kTall>(totals, merge);
    repeat<kTall>([&](int i) {
      if (kRows % kTall == 0 || top + i < kRows) finish(matrix, top + i, at, totals[i]);
    });
  });
}

// Each row takes one lane for each partial total. Spare lanes of the last warp repeat the last row.
template <int kBatch, int kRows, int kColumns, int kTerms, int kTotals, int kPartials, class Total>
JAXSCAN_DEVICE void fold_rows(Total identity, auto add, auto merge, auto finish) {
  constexpr int kWidth = kPartials ? kPartials : kWarp, kAllRows = kBatch * kRows;
  for_each<1, ceil_div(kAllRows * kWidth, kWarp), kWarp>([&](int, u32 warp, u32 lane) {
    const u32 group = (warp * kWarp + lane) / kWidth, index = min_of<u32>(group, kAllRows - 1);
    const int matrix = index / kRows, row = index % kRows, first = lane % kWidth;
    Total total = identity;
    JAXSCAN_UNROLL(1)
    for (int term = 0; term < kTerms; ++term) {
      JAXSCAN_UNROLL((kTotals > 4 ? 4 : 1))
      for (int at = first; at < kColumns; at += kWidth) total = add(matrix, row, at, term, total);
    }
    JAXSCAN_UNROLL(5)
    for (int span = kWidth / 2; span > 0; span /= 2) {
      if (span < kColumns) total = merge(total, from_lane(total, lane ^ span));
    }
    if (first == 0 && group < kAllRows) finish(matrix, row, 0, total);
  });
}

}  // namespace jaxscan::cuda
