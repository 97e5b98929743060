// Checks a call's arrays against an operator's signature, and describes them as one strided box,
// the view. Each operand of the operator has a number, which is its slot.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/signature.h"

namespace jaxscan {

struct Array {
  DType type = DType::kAbsent;
  std::vector<i64> shape;
  void* data = nullptr;  // This is null while a call is only being planned.

  // An array of kBytes is one of the parts that interleave in a buffer. Any other is row-major.
  int width = 1;  // An element of kBytes has this many bytes.
  i64 part = 0;
  i64 parts = 1;
  std::vector<i64> strides{};
  i64 offset = 0;  // `data` is this many bytes into the buffer.

  int element_bytes() const { return size_of(type) * width; }
};

struct Dim {
  i64 extent;
  bool along;                // Steps go along it: it is the axis of a scan, or one that is reduced.
  std::vector<i64> strides;  // Each slot has one, in elements. A stride of 0 broadcasts.
};

// The dimensions are in memory order. Those of extent 1 are dropped, and neighbours are merged
// wherever every array allows it, so a scan without broadcasting is at most [outer, length, inner].
struct View {
  std::vector<Array> arrays;  // Each slot has one.
  std::vector<Dim> dims;
  int axis;  // This is the innermost dimension that steps go along. A scan has no other.

  i64 length() const;  // Returns the number of steps in a line.
  i64 elements(int first_dim, int end_dim) const;
  i64 elements() const { return elements(0, int(dims.size())); }
};

// Puts a buffer in its slot, which must be free. Throws std::invalid_argument.
//
// A buffer of kBytes has the shape (p0, n0, p1, n1, ..., bytes). It fills p0 p1 ... slots, in
// row-major order, each with an array of shape (n0, n1, ...).
void place(const Signature& signature, int slot, const Array& buffer, bool is_result,
           std::vector<Array>& arrays);

// Each window is (slot, start, length). It limits a generated kernel's input to those steps.
// `axes` count from the end, so they are negative. Throws std::invalid_argument.
View make_view(const Signature& signature, std::vector<Array> arrays, std::span<const i64> axes,
               std::span<const i64> windows = {});

i64 size_in_bytes(const Array& array);
bool accepts(const Slot& slot, DType stored);
std::vector<std::string> operand_names(const Signature& signature);
const char* name_of(DType type);
DType dtype_named(std::string_view name);

}  // namespace jaxscan
