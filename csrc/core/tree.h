// Defines the fixed order in which the totals of a line's tiles are combined.
//
// Tiles are the leaves of a tree. The prefix of a tile is the fold of its left siblings, after the
// fold of its parent's left siblings, and so on. The order depends on the tile's index alone, so
// the bits do not depend on timing, and rounding error grows with the depth, not the length.
#pragma once

#include "core/base.h"

namespace jaxscan {

struct Tree {
  int radix_bits;

  JAXSCAN_INLINE constexpr int radix() const { return 1 << radix_bits; }

  // Returns the ancestor of `tile` at `level`. At level 0, that is the tile itself.
  JAXSCAN_INLINE constexpr i64 node(i64 tile, int level) const {
    return tile >> (radix_bits * level);
  }

  JAXSCAN_INLINE constexpr int left_siblings(i64 tile, int level) const {
    return int(node(tile, level) & (radix() - 1));
  }

  // Returns the number of levels that the prefixes of a line of `tiles` tiles need.
  JAXSCAN_INLINE constexpr int levels(i64 tiles) const {
    int count = 0;
    while (node(tiles - 1, count) > 0) ++count;
    return count;
  }
};

}  // namespace jaxscan
