// With JAXSCAN_POISON_BUFFERS=1 in the environment, results and scratch are filled with a poison
// value before a kernel runs. A test then detects a value that is read or returned but never
// written.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

#include "core/base.h"

namespace jaxscan::cpu {

// Repeated, this byte is NaN in every floating-point type and -1 in every signed integer type.
inline constexpr int kPoisonByte = 0xff;

// The environment variable is read once, at the first call.
inline bool is_poison_enabled() {
  static const bool is_enabled = [] {
    const char* value = std::getenv("JAXSCAN_POISON_BUFFERS");
    return value && std::string_view(value) == "1";
  }();
  return is_enabled;
}

// Does nothing unless poison is enabled.
inline void poison_buffer(void* data, i64 byte_count) {
  if (is_poison_enabled() && byte_count > 0) std::memset(data, kPoisonByte, byte_count);
}

// The memory is uninitialised unless poison is enabled.
inline std::unique_ptr<char[]> allocate_scratch(i64 byte_count) {
  auto scratch = std::make_unique_for_overwrite<char[]>(byte_count);
  poison_buffer(scratch.get(), byte_count);
  return scratch;
}

}  // namespace jaxscan::cpu
