// Describes the problems of a loop to its kernel.
//
// A loop runs one step function over many independent *problems*, which lie along some batch axes.
// A *group* is the problems that run side by side, in the lanes of some vectors or of a warp. They
// are neighbours along the last axis. A *box* is the groups that one thread or block takes.
#pragma once

#include "core/base.h"

namespace jaxscan {

inline constexpr int kMaxLoopAxes = 8;

struct LoopShape {
  i64 length;
  i64 extents[kMaxLoopAxes];
  i64 box_extents[kMaxLoopAxes];  // The last axis has a whole number of groups in a box.
  u32 boxes[kMaxLoopAxes];        // There are this many along each axis.
  char* scratch;                  // Only CUDA sets this. The CPU passes scratch to `run_box`.
};

// This says how an array's elements for neighbouring lanes lie in memory.
enum class LaneLayout { kShared, kAdjacent, kStrided };

// The source of a loop derives a type from this for each of its arrays, and adds these functions:
//
//   base(at)                         the offset of a group's first element, at step 0
//   offset(shape, step, word, lane)  the offset of another element from that one
//   writes(at)                       whether this group stores the result, if others have it too
//   adds(at)                         whether an earlier group has stored its share of the result
template <int kIndex_, class Stored_, class Word_, int kWords_, LaneLayout kLayout_>
struct LoopArray {
  static constexpr int kIndex = kIndex_;
  using Stored = Stored_;                 // Memory holds a word in this type,
  using Word = Word_;                     // and the kernel in this one, which may be wider.
  static constexpr int kWords = kWords_;  // A problem has this many at each step.
  static constexpr LaneLayout kLayout = kLayout_;

  // The source sets those of these that hold.
  static constexpr bool kWordsAdjacent = false;  // A problem's words follow one another in memory,
  static constexpr bool kStepsAdjacent = false;  // and so do its steps.
  static constexpr bool kSumsLanes = false;  // The lanes have shares of a result that is shared.
  static constexpr bool kIsStaged = false;   // It is an x or a y.
  static JAXSCAN_INLINE bool writes(const auto&) { return true; }
  static JAXSCAN_INLINE bool adds(const auto&) { return false; }
};

// This is a cursor over the groups of a box.
template <int kAxes, int kWidth>
struct LoopPlace {
  const LoopShape& shape;
  char* const* arrays;
  u32 box[kAxes];
  i64 index[kAxes];  // It is that of the group's first problem.

  JAXSCAN_INLINE LoopPlace(const LoopShape& shape, char* const* arrays, u32 number)
      : shape(shape), arrays(arrays) {
    repeat<kAxes>([&](int inner) {
      const int axis = kAxes - 1 - inner;
      box[axis] = axis == 0 ? number : number % shape.boxes[axis];
      if (axis > 0) number /= shape.boxes[axis];
      index[axis] = first(axis);
    });
  }

  JAXSCAN_INLINE i64 first(int axis) const { return box[axis] * shape.box_extents[axis]; }

  // Returns how many of the group's lanes have a problem.
  JAXSCAN_INLINE int lanes() const {
    return int(min_of<i64>(kWidth, shape.extents[kAxes - 1] - index[kAxes - 1]));
  }

  // Moves to the next group. After the last it returns false, and is at the first again.
  JAXSCAN_INLINE bool next() {
    bool has_moved = false;
    repeat<kAxes>([&](int inner) {
      if (has_moved) return;
      const int axis = kAxes - 1 - inner;
      index[axis] += inner == 0 ? kWidth : 1;
      has_moved = index[axis] < min_of(first(axis) + shape.box_extents[axis], shape.extents[axis]);
      if (!has_moved) index[axis] = first(axis);
    });
    return has_moved;
  }

  // Returns the address of the group's first element of an array, at a step.
  template <class Array>
  JAXSCAN_INLINE typename Array::Stored* address(i64 step) const {
    return reinterpret_cast<typename Array::Stored*>(arrays[Array::kIndex]) + Array::base(*this) +
           Array::offset(shape, step, 0, 0);
  }
};

}  // namespace jaxscan
