// Combines the totals of a line group's tiles in the order of core/tree.h, as they come.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/tree.h"
#include "cpu/kernel.h"

namespace jaxscan::cpu {

inline constexpr Tree kTree{4};
inline constexpr i64 kCacheLine = 64;

inline i64 whole_cache_lines(i64 bytes) { return ceil_div(bytes, kCacheLine) * kCacheLine; }

inline char* align(char* data) {
  return data + (-reinterpret_cast<std::uintptr_t>(data) & (kCacheLine - 1));
}

// Every pointer is to one state for each line.
struct PrefixTree {
  const KernelVariant& variant;
  const Options& options;
  int lines;
  char* folds;  // Each level holds the fold of the left siblings of the next tile's ancestor.
  i64 level_bytes;

  // Sets `result` to `earlier` then `later`, or to `later` alone if `earlier` is null.
  void combine(const char* earlier, const char* later, char* result) const {
    if (earlier) {
      variant.combine(options, earlier, later, result, lines);
    } else {
      std::memcpy(result, later, i64(lines) * variant.state_bytes);
    }
  }

  // Finds the total of the tiles before `tile`, which have all been added.
  void fold_prefix(i64 tile, char* prefix, int lowest_level = 0) const {
    const char* so_far = nullptr;
    for (int level = kTree.levels(tile + 1) - 1; level >= lowest_level; --level) {
      if (kTree.left_siblings(tile, level) == 0) continue;
      combine(so_far, folds + level * level_bytes, prefix);
      so_far = prefix;
    }
  }

  // Does the same as `fold_prefix` in one combine, for consecutive tiles from `first`. `upper`
  // keeps what siblings share.
  void next_prefix(i64 tile, i64 first, char* upper, char* prefix) const {
    const bool is_first_child = kTree.left_siblings(tile, 0) == 0;
    if (is_first_child || tile == first) fold_prefix(tile, upper, 1);
    if (!is_first_child) return combine(tile < kTree.radix() ? nullptr : upper, folds, prefix);
    if (tile > 0) combine(nullptr, upper, prefix);
  }

  // The last tile of a line group must not be added: it could need one more level.
  void add(i64 tile, const char* total) const {
    for (int level = 0;; ++level) {
      char* fold = folds + level * level_bytes;
      const int siblings = kTree.left_siblings(tile, level);
      combine(siblings == 0 ? nullptr : fold, total, fold);
      if (siblings < kTree.radix() - 1) return;
      total = fold;
    }
  }
};

}  // namespace jaxscan::cpu
