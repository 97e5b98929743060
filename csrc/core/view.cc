#include "core/view.h"

#include <algorithm>
#include <iterator>
#include <sstream>

namespace jaxscan {
namespace {

constexpr const char* kTypeNames[] = {"absent",    "bool",       "int32",   "int64",
                                      "float16",   "bfloat16",   "float32", "float64",
                                      "complex64", "complex128", "bytes"};

std::string to_string(const std::vector<i64>& shape) {
  std::string text;
  for (i64 extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "(" + text + ")";
}

[[noreturn]] void reject(const Signature& signature, int slot, const std::string& problem) {
  throw std::invalid_argument(operand_names(signature)[slot] + " " + problem);
}

// Returns the shape that the arrays broadcast to, if they agree on one.
std::vector<i64> common_shape(const Signature& signature, const std::vector<Array>& arrays) {
  const auto first = std::find_if(arrays.begin(), arrays.end(),
                                  [](const Array& array) { return array.type != DType::kAbsent; });
  if (first == arrays.end()) throw std::invalid_argument("there are no operands");
  std::vector<i64> shape = first->shape;
  for (int slot = 0; slot < signature.size; ++slot) {
    const Array& array = arrays[slot];
    if (array.type == DType::kAbsent) continue;
    if (array.shape.size() != shape.size()) {
      reject(signature, slot,
             "has shape " + to_string(array.shape) + ", but the other operands have rank " +
                 std::to_string(shape.size()));
    }
    for (size_t d = 0; d < shape.size(); ++d) {
      if (shape[d] == 1) shape[d] = array.shape[d];
    }
  }
  return shape;
}

void check(const Signature& signature, int slot, const Array& array, const std::vector<i64>& shape,
           const std::vector<bool>& along) {
  const Slot& expected = signature.slots[slot];
  if (!accepts(expected, array.type)) {
    reject(signature, slot,
           std::string("has type ") + name_of(array.type) + ", not " + name_of(expected.type));
  }
  if (array.type == DType::kBytes && array.width != expected.bytes) {
    reject(signature, slot, "has elements of " + std::to_string(array.width) + " bytes");
  }
  for (size_t d = 0; d < shape.size(); ++d) {
    const i64 full = along[d] && is_per_line(expected.role) ? 1 : shape[d];
    if (array.shape[d] != full && (array.shape[d] != 1 || is_output(expected.role))) {
      reject(signature, slot,
             "has shape " + to_string(array.shape) + ", which does not fit steps of shape " +
                 to_string(shape));
    }
  }
}

void narrow(const Signature& signature, std::vector<Array>& arrays, i64 axis,
            std::span<const i64> windows) {
  for (; !windows.empty(); windows = windows.subspan(3)) {
    const i64 slot = windows[0];
    if (windows.size() < 3 || slot < 0 || slot >= signature.size ||
        arrays[slot].type != DType::kBytes || signature.slots[slot].role != Role::kInput) {
      throw std::invalid_argument("slot " + std::to_string(slot) + " cannot have a window");
    }
    Array& array = arrays[slot];
    const i64 start = windows[1], length = windows[2];
    if (start < 0 || length < 1 || length > array.shape[axis] - start) {
      reject(signature, slot, "has no such window in shape " + to_string(array.shape));
    }
    const i64 skipped = start * array.strides[axis] * array.width;
    array.offset += skipped;
    if (array.data) array.data = static_cast<char*>(array.data) + skipped;
    array.shape[axis] = length;
  }
}

bool continues(const Dim& outer, const Dim& inner) {
  return outer.along == inner.along &&
         std::equal(outer.strides.begin(), outer.strides.end(), inner.strides.begin(),
                    [&](i64 wide, i64 narrow) { return wide == narrow * inner.extent; });
}

}  // namespace

i64 View::elements(int first_dim, int end_dim) const {
  i64 count = 1;
  for (int d = first_dim; d < end_dim; ++d) count *= dims[d].extent;
  return count;
}

i64 View::length() const {
  i64 count = 1;
  for (const Dim& dim : dims) count *= dim.along ? dim.extent : 1;
  return count;
}

void place(const Signature& signature, int slot, const Array& buffer, bool is_result,
           std::vector<Array>& arrays) {
  const auto put = [&](i64 at, const Array& array) {
    if (at < 0 || at >= signature.size || arrays[at].type != DType::kAbsent ||
        is_output(signature.slots[at].role) != is_result) {
      throw std::invalid_argument("an array cannot go in slot " + std::to_string(at));
    }
    arrays[at] = array;
  };
  if (buffer.type != DType::kBytes) return put(slot, buffer);
  if (buffer.shape.size() % 2 == 0 || size_in_bytes(buffer) == 0) {
    throw std::invalid_argument("a buffer of shape " + to_string(buffer.shape) + " has no parts");
  }

  const int rank = int(buffer.shape.size() / 2);
  Array array{DType::kBytes, std::vector<i64>(rank)};
  array.strides.resize(rank);
  array.width = int(buffer.shape.back());
  for (i64 d = rank - 1, stride = 1; d >= 0; --d) {
    array.shape[d] = buffer.shape[2 * d + 1];
    array.strides[d] = stride;
    array.parts *= buffer.shape[2 * d];
    stride *= array.shape[d] * buffer.shape[2 * d];
  }
  for (; array.part < array.parts; ++array.part) {
    i64 offset = 0;
    for (i64 d = rank - 1, rest = array.part; d >= 0; rest /= buffer.shape[2 * d--]) {
      offset += rest % buffer.shape[2 * d] * array.shape[d] * array.strides[d];
    }
    array.offset = offset * array.width;
    if (buffer.data) array.data = static_cast<char*>(buffer.data) + array.offset;
    put(slot + array.part, array);
  }
}

View make_view(const Signature& signature, std::vector<Array> arrays, std::span<const i64> axes,
               std::span<const i64> windows) {
  std::vector<i64> shape = common_shape(signature, arrays);
  const i64 rank = i64(shape.size());
  if (axes.empty() || (axes.size() > 1 && (!signature.reduces || signature.is_generated()))) {
    throw std::invalid_argument("this operator cannot take " + std::to_string(axes.size()) +
                                " axes");
  }
  std::vector<bool> along(rank);
  for (i64 axis : axes) {
    if (axis >= 0 || axis < -rank) {
      throw std::invalid_argument("axis " + std::to_string(axis) +
                                  " does not count from the end of " + to_string(shape));
    }
    along[axis + rank] = true;
  }
  narrow(signature, arrays, axes[0] + rank, windows);
  shape = common_shape(signature, arrays);
  for (int slot = 0; slot < signature.size; ++slot) {
    const bool present = arrays[slot].type != DType::kAbsent;
    if (present) check(signature, slot, arrays[slot], shape, along);
    if (!present && signature.slots[slot].type == DType::kBytes)
      reject(signature, slot, "is absent");
  }
  i64 elements = 1;
  for (i64 extent : shape) {
    if (extent <= 0 || __builtin_mul_overflow(elements, extent, &elements)) {
      throw std::invalid_argument("kernels cannot scan an array of shape " + to_string(shape));
    }
  }

  // A line of one step still needs a dimension to go along.
  const bool one_step =
      std::all_of(axes.begin(), axes.end(), [&](i64 axis) { return shape[axis + rank] == 1; });
  // The list is built from the innermost dimension outwards, and then reversed.
  std::vector<Dim> dims;
  std::vector<i64> sizes(signature.size, 1);
  for (i64 d = rank - 1; d >= 0; --d) {
    if (shape[d] == 1 && !(one_step && d == axes[0] + rank)) continue;
    Dim dim{shape[d], along[d], std::vector<i64>(signature.size, 0)};
    for (int slot = 0; slot < signature.size; ++slot) {
      if (arrays[slot].type == DType::kAbsent || arrays[slot].shape[d] == 1) continue;
      dim.strides[slot] = arrays[slot].strides.empty() ? sizes[slot] : arrays[slot].strides[d];
      sizes[slot] *= shape[d];
    }
    if (!dims.empty() && continues(dim, dims.back())) {
      dims.back().extent *= dim.extent;
    } else {
      dims.push_back(std::move(dim));
    }
  }
  const auto innermost =
      std::find_if(dims.begin(), dims.end(), [](const Dim& dim) { return dim.along; });
  const int axis = int(dims.end() - innermost) - 1;
  std::reverse(dims.begin(), dims.end());
  return {std::move(arrays), std::move(dims), axis};
}

i64 size_in_bytes(const Array& array) {
  i64 bytes = array.element_bytes();
  for (i64 extent : array.shape) bytes *= extent;
  return bytes;
}

bool accepts(const Slot& slot, DType stored) {
  return stored == slot.type || converts(slot.role, slot.type, stored);
}

std::vector<std::string> operand_names(const Signature& signature) {
  std::istringstream names(signature.operand_names);
  return {std::istream_iterator<std::string>(names), {}};
}

const char* name_of(DType type) { return kTypeNames[int(type)]; }

DType dtype_named(std::string_view name) {
  for (size_t type = 1; type < std::size(kTypeNames); ++type) {
    if (name == kTypeNames[type]) return DType(type);
  }
  throw std::invalid_argument("kernels have no type " + std::string(name));
}

}  // namespace jaxscan
