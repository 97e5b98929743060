// Decodes a call from XLA. The handlers of every back end share this convention.
//
// Operands and results are the arrays that are present, in any order; the attribute `slots` gives
// the slot of each. One more result, the last, is scratch. It is empty on the CPU, whose
// kernels allocate their own.
//
// A call that XLA may partition has its axes in another order than memory has. Its attribute `dims`
// then says, for each array and each axis in memory, which axis of the buffer that is. For -1 the
// extent is 1: see jaxscan/_runtime/partitioned.py.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <string>

#include "core/kernels.h"
#include "core/schedule.h"
#include "xla/ffi/api/ffi.h"

namespace jaxscan::ffi {

namespace xf = xla::ffi;

inline DType dtype_of(xf::DataType type) {
  switch (type) {
    case xf::DataType::PRED:
      return DType::kBool;
    case xf::DataType::S32:
    case xf::DataType::U32:
      return DType::kI32;
    case xf::DataType::S64:
    case xf::DataType::U64:
      return DType::kI64;
    case xf::DataType::F16:
      return DType::kF16;
    case xf::DataType::BF16:
      return DType::kBF16;
    case xf::DataType::F32:
      return DType::kF32;
    case xf::DataType::F64:
      return DType::kF64;
    case xf::DataType::C64:
      return DType::kC64;
    case xf::DataType::C128:
      return DType::kC128;
    default:
      throw std::invalid_argument("kernels do not take XLA type " + std::to_string(int(type)));
  }
}

template <class T>
T value_or_throw(xf::ErrorOr<T> result) {
  if (result.has_error()) throw std::invalid_argument(result.error().message());
  return *result;
}

// These counts let checks tell that a generated kernel ran, or an instance of a family.
inline std::atomic<i64> generated_calls = 0, family_calls = 0;

// Every method throws std::invalid_argument if the call is malformed.
struct Call {
  xf::RemainingArgs operands;
  xf::RemainingRets results;
  xf::Dictionary attributes;

  template <class T>
  T attribute(std::string_view name) const {
    return value_or_throw(attributes.get<T>(name));
  }

  // A loop has a convention of its own: see loop_call.h.
  bool is_loop() const { return attributes.contains("boxes"); }

  std::string_view name() const { return attribute<std::string_view>("operator"); }
  DType type() const { return dtype_named(attribute<std::string_view>("type")); }

  template <class Kernel>
  const Kernel& kernel(const std::vector<Kernel>& kernels) const {
    return find_kernel(kernels, name(), type());
  }

  Options options() const {
#define JAXSCAN_READ_OPTION(name) attribute<bool>(#name),
    return {JAXSCAN_OPTIONS(JAXSCAN_READ_OPTION)};
#undef JAXSCAN_READ_OPTION
  }

  Schedule schedule() const {
    const auto fields = attribute<xf::Span<const int32_t>>("schedule");
    return Schedule::decode({fields.begin(), fields.size()});
  }

  xf::Span<const int32_t> slots() const {
    const auto slots = attribute<xf::Span<const int32_t>>("slots");
    if (slots.size() + 1 != operands.size() + results.size() || results.empty()) {
      throw std::invalid_argument("slots must name every operand and result but the scratch");
    }
    return slots;
  }

  View view(const Signature& signature) const {
    const auto slots = this->slots();
    std::vector<Array> arrays(signature.size);
    for (size_t i = 0; i < slots.size(); ++i) {
      const bool is_result = i >= operands.size();
      const xf::AnyBuffer buffer = operand_or_result(i);
      Array array{DType::kBytes, shape_in_memory(buffer, i, slots.size()), buffer.untyped_data()};
      if (!signature.is_generated()) {
        array.type = dtype_of(buffer.element_type());
      } else if (!array.shape.empty()) {
        array.shape.back() *= xf::ByteWidth(buffer.element_type());
      }
      place(signature, slots[i], array, is_result, arrays);
    }
    const auto axes = attribute<xf::Span<const int64_t>>("axes");
    std::vector<i64> windows;
    if (attributes.contains("windows")) {
      const auto given = attribute<xf::Span<const int64_t>>("windows");
      windows.assign(given.begin(), given.end());
    }
    return make_view(signature, std::move(arrays), std::vector<i64>(axes.begin(), axes.end()),
                     windows);
  }

  std::vector<i64> shape_in_memory(const xf::AnyBuffer& buffer, size_t index, size_t arrays) const {
    const auto extents = buffer.dimensions();
    std::vector<i64> shape(extents.begin(), extents.end());
    if (!attributes.contains("dims") || buffer.element_count() == 0) return shape;
    const auto dims = attribute<xf::Span<const int32_t>>("dims");
    const i64 rank = i64(shape.size());
    if (dims.size() != arrays * rank) throw std::invalid_argument("dims must cover every axis");
    const int32_t* order = dims.begin() + index * rank;
    for (i64 d = 0; d < rank; ++d) {
      if (order[d] < -1 || order[d] >= rank ||
          (order[d] >= 0 && std::count(order, order + d, order[d]))) {
        throw std::invalid_argument("dims cannot take axis " + std::to_string(order[d]));
      }
      shape[d] = order[d] < 0 ? 1 : extents[order[d]];
    }
    return shape;
  }

  // Workers write results while others still read operands, so an overlap would give wrong numbers.
  // XLA:GPU makes one if it fuses a slice and an update into the call: see
  // jaxscan/_runtime/backends.py. With `allows_aliases`, a result may be exactly an operand.
  void check_overlap(bool allows_aliases = false) const {
    const auto bounds = [](const xf::AnyBuffer& buffer) {
      const auto begin = reinterpret_cast<std::uintptr_t>(buffer.untyped_data());
      return std::pair(begin, begin + buffer.size_bytes());
    };
    for (size_t i = 0; i < results.size(); ++i) {
      const auto [begin, end] = bounds(result(i));
      for (size_t other = 0; other < operands.size() + i; ++other) {
        const bool is_operand = other < operands.size();
        const size_t index = is_operand ? other : other - operands.size();
        const auto [other_begin, other_end] = bounds(operand_or_result(other));
        if (std::max(begin, other_begin) >= std::min(end, other_end)) continue;
        if (allows_aliases && is_operand && begin == other_begin && end == other_end) continue;
        throw std::invalid_argument("result " + std::to_string(i) + " overlaps " +
                                    (is_operand ? "operand " : "result ") + std::to_string(index));
      }
    }
  }

  std::span<char> scratch() const {
    const xf::AnyBuffer buffer = result(results.size() - 1);
    if (buffer.element_type() != xf::DataType::U8)
      throw std::invalid_argument("scratch must be uint8");
    return {static_cast<char*>(buffer.untyped_data()), buffer.size_bytes()};
  }

  xf::AnyBuffer operand(size_t index) const {
    return value_or_throw(operands.get<xf::AnyBuffer>(index));
  }

  xf::AnyBuffer result(size_t index) const {
    return *value_or_throw(results.get<xf::AnyBuffer>(index));
  }

  // The index counts the operands first, and then the results.
  xf::AnyBuffer operand_or_result(size_t index) const {
    return index < operands.size() ? operand(index) : result(index - operands.size());
  }
};

// No exception may unwind into XLA.
inline xf::Error report_errors(const auto& body) {
  try {
    body();
    return xf::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xf::Error::InvalidArgument(std::string("jaxscan: ") + error.what());
  } catch (const std::exception& error) {
    return xf::Error::Internal(std::string("jaxscan: ") + error.what());
  }
}

}  // namespace jaxscan::ffi
