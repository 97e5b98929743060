// Models global memory: which buffers a call may touch and how, and how much of them it moved.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "thread.h"

namespace jaxscan::emulator {

enum class Use { kOperand, kResult, kScratch };

// Traffic counts the bytes of the 32-byte sectors that each warp access touches. A word that is
// polled counts once.
struct Traffic {
  long long arrays;
  long long scratch;
  long long launches;
  long long memsets;
};

// These are a block's accesses since its last barrier. Threads do not run in step here, so a warp
// access is taken to be the n-th access of one size to one buffer by each thread of a warp.
class Touches {
 public:
  void add(int thread, int buffer, int bytes, const void* address, bool is_scratch);
  void flush(Traffic& traffic);

 private:
  std::vector<std::uint16_t> ordinals_;  // It is indexed by thread, buffer and size.
  std::vector<std::pair<std::uint64_t, std::uintptr_t>> sectors_;  // Each is (warp access, sector).
};

class Memory {
 public:
  static constexpr int kMaxBuffers = 64;

  // Forgets the buffers of the call before.
  void detach_all();
  // Results and scratch are poisoned, unless they are too large to touch.
  void attach(Use use, std::span<char> bytes, bool poison = true);

  // Each returns what is wrong, or null. `touches` is null if nothing is being counted.
  const char* check(Access access, const void* address, int bytes, int thread, Touches* touches);
  const char* set(void* address, int value, size_t bytes);

  struct Buffer {
    Use use;
    std::span<char> bytes;
    std::vector<char> history;  // Each word of scratch has an entry.
  };
  const std::vector<Buffer>& buffers() const { return buffers_; }

 private:
  Buffer* find(const void* address, size_t bytes);

  std::vector<Buffer> buffers_;
};

}  // namespace jaxscan::emulator
