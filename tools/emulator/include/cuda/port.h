// Stands in for csrc/cuda/port.h. The accesses themselves are made here, and not in the machine, so
// that sanitizers see them as the kernel's own.
#pragma once

#include <type_traits>
#include <utility>

#include "core/half.h"
#include "thread.h"

// Under a host compiler these would mean something else, and silently.
#pragma GCC poison __shared__ __syncthreads threadIdx blockIdx

#define JAXSCAN_DEVICE inline
#define JAXSCAN_UNROLL(count) static_assert(count > 0);
#define JAXSCAN_TABLE constexpr
#define JAXSCAN_MATH(name) __builtin_##name
#define JAXSCAN_EXPORT_KERNEL(name, Kernel)                                  \
  extern "C" __attribute__((visibility("default"))) const void* const name = \
      make_entry(Kernel::run);
#define JAXSCAN_EXPORT_LOOP_KERNEL JAXSCAN_EXPORT_KERNEL

namespace jaxscan::cuda {

inline int thread_index() { return emulator::place.thread; }
inline int lane_index() { return thread_index() % 32; }
inline u32 block_index() { return emulator::place.block; }
inline char* shared_memory() { return emulator::place.shared; }
inline char* opaque_global(char* pointer) { return pointer; }
inline char* opaque_shared(char* pointer) { return pointer; }
using emulator::back_off;
using emulator::barrier;
using emulator::barrier_or;

inline void sync_warp(u32 mask) { emulator::meet(emulator::Meeting::kSync, mask); }
inline u32 vote(u32 mask, bool yes) { return emulator::meet(emulator::Meeting::kVote, mask, yes); }
inline u32 shuffle(u32 mask, u32 value, int lane) {
  return emulator::meet(emulator::Meeting::kShuffle, mask, value, lane & 31);
}
inline u32 shuffle_up(u32 mask, u32 value, int distance) {
  const int lane = lane_index();
  return shuffle(mask, value, lane < distance ? lane : lane - distance);
}

inline int leading_zeros(u32 bits) { return bits ? __builtin_clz(bits) : 32; }

struct alignas(16) Word16 {
  u64 halves[2];
};
template <int kBytes>
using Word =
    If<kBytes == 16, Word16, If<kBytes == 8, u64, If<kBytes == 4, u32, If<kBytes == 2, u16, u8>>>>;

template <class T>
T load_global(const char* from) {
  emulator::announce(emulator::Access::kLoad, from, sizeof(T));
  return reinterpret<T>(*reinterpret_cast<const Word<sizeof(T)>*>(from));
}

template <class T>
void store_global(char* to, T value) {
  emulator::announce(emulator::Access::kStore, to, sizeof(T));
  *reinterpret_cast<Word<sizeof(T)>*>(to) = reinterpret<Word<sizeof(T)>>(value);
}

// The bytes may land at any time up to the wait, so the target is poisoned now and filled then.
template <int kBytes>
void start_copy(char* to, const char* from) {
  emulator::announce(emulator::Access::kLoad, from, kBytes);
  emulator::defer({to, from, kBytes});
  __builtin_memset(to, emulator::kPoison, kBytes);
}

inline void wait_for_copies() {
  for (const emulator::Copy& copy : emulator::take_deferred()) {
    __builtin_memcpy(copy.to, copy.from, copy.bytes);
  }
}

inline u32 fetch_increment(u32* counter) {
  const emulator::Atomic turn(emulator::Access::kIncrement, counter, sizeof(u32));
  return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

inline void store_relaxed(u64* to, u64 word) {
  const emulator::Atomic turn(emulator::Access::kPublish, to, sizeof(u64));
  __atomic_store_n(to, word, __ATOMIC_RELAXED);
}

inline u64 load_relaxed(const u64* from) {
  const emulator::Atomic turn(emulator::Access::kPoll, from, sizeof(u64));
  return __atomic_load_n(from, __ATOMIC_RELAXED);
}

inline u64 multiply_high(u64 a, u64 b) { return u64(static_cast<unsigned __int128>(a) * b >> 64); }

inline float widen_float16(u16 bits) { return Float16::widen(u32(bits)); }
inline u16 narrow_float16(float value) { return u16(Float16::narrow(value)); }
inline u16 narrow_bfloat16(float value) { return u16(BFloat16::narrow(value)); }
inline u32 narrow_float16(float low, float high) {
  return narrow_float16(low) | u32(narrow_float16(high)) << 16;
}
inline u32 narrow_bfloat16(float low, float high) {
  return narrow_bfloat16(low) | u32(narrow_bfloat16(high)) << 16;
}

inline float approximate_exp2(float x) { return __builtin_exp2f(x); }
inline float approximate_log2(float x) { return __builtin_log2f(x); }

template <class... Parameters>
const emulator::Entry* make_entry(void (*kernel)(Parameters...)) {
  using Function = decltype(kernel);
  return emulator::register_kernel(
      {reinterpret_cast<void (*)()>(kernel), (sizeof(Parameters) + ...),
       [](void (*function)(), void** arguments) {
         [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
           reinterpret_cast<Function>(function)(
               *static_cast<std::remove_reference_t<Parameters>*>(arguments[kIndex])...);
         }(std::index_sequence_for<Parameters...>{});
       }});
}

}  // namespace jaxscan::cuda
