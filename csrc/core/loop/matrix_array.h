// Describes an array of a loop whose lanes go along the arrays of one problem.
#pragma once

#include "core/loop/shape.h"

namespace jaxscan {

// In the kernel's own memory, one step of the array is a matrix, whose rows are `kPitch` words
// apart. Complex numbers and keys have two parts, and each part has a matrix of its own.
template <class Array, int kRows_, int kColumns_, int kPitch_, int kParts_, bool kRowsAreRuns_>
struct MatrixArray : Array {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kPitch = kPitch_, kParts = kParts_;
  // In the array too, the words of a row follow one another.
  static constexpr bool kRowsAreRuns = kRowsAreRuns_;
  static constexpr int kStepWords = kParts * kRows * kPitch;

  // Returns where the kernel holds one of a step's words.
  static JAXSCAN_INLINE constexpr int place(int row, int column, int part) {
    return (part * kRows + row) * kPitch + column;
  }
};

// Returns the words at an offset, in bytes, from the start of a line, the stage or the tape.
template <class T>
JAXSCAN_INLINE T* words_at(auto& memory, int offset) {
  return reinterpret_cast<T*>(memory.bytes + offset);
}

}  // namespace jaxscan
