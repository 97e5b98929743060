#include "memory.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace jaxscan::emulator {
namespace {

constexpr int kWarp = 32;
constexpr int kSector = 32;
constexpr int kSizes = 5;  // An access has 1, 2, 4, 8 or 16 bytes.
constexpr char kCleared = 1, kPublished = 2, kPolled = 4;

}  // namespace

void Touches::add(int thread, int buffer, int bytes, const void* address, bool is_scratch) {
  constexpr int kKinds = Memory::kMaxBuffers * kSizes;
  const int kind = buffer * kSizes + std::countr_zero(unsigned(bytes));
  if (ordinals_.size() < size_t(thread + 1) * kKinds) ordinals_.resize((thread + 1) * kKinds);
  const std::uint64_t ordinal = ordinals_[thread * kKinds + kind]++;
  const std::pair touch((ordinal << 32) | ((thread / kWarp * kKinds + kind) << 1) | is_scratch,
                        reinterpret_cast<std::uintptr_t>(address) / kSector);
  sectors_.push_back(touch);
}

void Touches::flush(Traffic& traffic) {
  if (sectors_.empty()) return;
  std::sort(sectors_.begin(), sectors_.end());
  sectors_.erase(std::unique(sectors_.begin(), sectors_.end()), sectors_.end());
  for (const auto& [access, _] : sectors_)
    (access & 1 ? traffic.scratch : traffic.arrays) += kSector;
  sectors_.clear();
  ordinals_.clear();
}

void Memory::detach_all() { buffers_.clear(); }

void Memory::attach(Use use, std::span<char> bytes, bool poison) {
  if (buffers_.size() == kMaxBuffers) throw std::length_error("the emulator has too many buffers");
  if (poison && use != Use::kOperand) std::fill(bytes.begin(), bytes.end(), char(kPoison));
  buffers_.push_back(
      {use, bytes, std::vector<char>(use == Use::kScratch ? bytes.size() / 8 + 1 : 0)});
}

Memory::Buffer* Memory::find(const void* address, size_t bytes) {
  for (Buffer& buffer : buffers_) {
    const size_t offset = reinterpret_cast<std::uintptr_t>(address) -
                          reinterpret_cast<std::uintptr_t>(buffer.bytes.data());
    if (offset < buffer.bytes.size() && bytes <= buffer.bytes.size() - offset) return &buffer;
  }
  return nullptr;
}

const char* Memory::check(Access access, const void* address, int bytes, int thread,
                          Touches* touches) {
  if (reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) return "misaligned global access";
  Buffer* buffer = find(address, bytes);
  if (!buffer) return "global access out of bounds";
  const Use wanted = access == Access::kLoad    ? Use::kOperand
                     : access == Access::kStore ? Use::kResult
                                                : Use::kScratch;
  if (buffer->use != wanted) return "access to the wrong kind of buffer";
  if (wanted == Use::kScratch) {
    char& history = buffer->history[(static_cast<const char*>(address) - buffer->bytes.data()) / 8];
    if (access == Access::kPublish) {
      if (history & kPublished) return "a word is published twice";
      history |= kPublished;
    } else if (!(history & (kCleared | kPublished))) {
      return "read of uncleared scratch";
    } else if (access == Access::kPoll) {
      if (history & kPolled) return nullptr;
      history |= kPolled;
    }
  }
  if (touches) {
    touches->add(thread, int(buffer - buffers_.data()), bytes, address, wanted == Use::kScratch);
  }
  return nullptr;
}

const char* Memory::set(void* address, int value, size_t bytes) {
  Buffer* buffer = find(address, bytes);
  if (!buffer || buffer->use != Use::kScratch) return "memset outside scratch";
  std::memset(address, value, bytes);
  const size_t offset = static_cast<char*>(address) - buffer->bytes.data();
  for (size_t word = (offset + 7) / 8; word < (offset + bytes) / 8; ++word) {
    buffer->history[word] = kCleared;
  }
  return nullptr;
}

}  // namespace jaxscan::emulator
