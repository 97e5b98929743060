// Wraps all that the kernels use of CUDA itself. The emulator replaces this header.
// To use a feature that sm_80 lacks, raise `newest_ptx` in cmake/cuda.cmake.
#pragma once

#include "core/half.h"

#define JAXSCAN_DEVICE __device__ __forceinline__
// Lets a kernel index and point into a parameter without each thread making a local copy.
#if __CUDA_ARCH__ >= 700
#define JAXSCAN_PARAMETER const __grid_constant__
#else
#define JAXSCAN_PARAMETER const
#endif
#define JAXSCAN_PRAGMA(text) _Pragma(#text)
#define JAXSCAN_UNROLL(count) JAXSCAN_PRAGMA(unroll count)
#define JAXSCAN_TABLE __device__ const
#define JAXSCAN_MATH(name) ::name
// Defines a kernel under a name that the loader can ask for. kernels/export.h describes `Kernel`.
#define JAXSCAN_EXPORT_KERNEL(name, Kernel)                                             \
  extern "C" __global__ __launch_bounds__(Kernel::kThreads, Kernel::kBlocks) void name( \
      JAXSCAN_PARAMETER Grid grid, JAXSCAN_PARAMETER Buffers<Kernel::kSlots> buffers) { \
    Kernel::run(grid, buffers);                                                         \
  }
// Defines the kernel of a loop in the same way. `Kernel` is a LoopKernel (loop/box.h).
#define JAXSCAN_EXPORT_LOOP_KERNEL(name, Kernel)                                       \
  extern "C" __global__ __launch_bounds__(JAXSCAN_THREADS) void name(                  \
      JAXSCAN_PARAMETER LoopShape shape, JAXSCAN_PARAMETER Kernel::Addresses arrays) { \
    Kernel::run(shape, arrays);                                                        \
  }

namespace jaxscan::cuda {

JAXSCAN_DEVICE int thread_index() { return threadIdx.x; }
JAXSCAN_DEVICE u32 block_index() { return blockIdx.x; }

// This is the thread's index modulo 32. If the compiler saw that, it would turn the addition of a
// multiple of 32 into an OR, which it then cannot make the constant offset of a load.
JAXSCAN_DEVICE int lane_index() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

JAXSCAN_DEVICE void barrier() { __syncthreads(); }
// It is a barrier that returns whether `flag` is true in any thread of the block.
JAXSCAN_DEVICE bool barrier_or(bool flag) { return __syncthreads_or(flag) != 0; }

// Each of these four waits until every lane in `mask` has made the same call. Only `sync_warp`
// orders the lanes' accesses to memory.
JAXSCAN_DEVICE void sync_warp(u32 mask) { __syncwarp(mask); }
JAXSCAN_DEVICE u32 vote(u32 mask, bool yes) { return __ballot_sync(mask, yes); }
JAXSCAN_DEVICE u32 shuffle(u32 mask, u32 value, int lane) { return __shfl_sync(mask, value, lane); }
// A lane with fewer than `distance` lanes before it gets its own value.
JAXSCAN_DEVICE u32 shuffle_up(u32 mask, u32 value, int distance) {
  return __shfl_up_sync(mask, value, distance);
}

JAXSCAN_DEVICE int leading_zeros(u32 bits) { return __clz(bits); }

JAXSCAN_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Each of these two returns its pointer, but hides how that was worked out. The compiler then adds
// constants to it for free within each access, where it would otherwise regroup the whole sum.
JAXSCAN_DEVICE char* opaque_global(char* pointer) {
  u64 address = __cvta_generic_to_global(pointer);
  asm("" : "+l"(address));
  return static_cast<char*>(__cvta_global_to_generic(address));
}

JAXSCAN_DEVICE char* opaque_shared(char* pointer) {
  u32 address = u32(__cvta_generic_to_shared(pointer));
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// This built-in type moves `kBytes` in one instruction. It must be aligned to its size.
template <int kBytes>
using Word =
    If<kBytes == 16, uint4, If<kBytes == 8, u64, If<kBytes == 4, u32, If<kBytes == 2, u16, u8>>>>;

// This is only for operands, which nothing writes while the kernel runs.
template <class T>
JAXSCAN_DEVICE T load_global(const char* from) {
  return reinterpret<T>(__ldg(reinterpret_cast<const Word<sizeof(T)>*>(from)));
}

template <class T>
JAXSCAN_DEVICE void store_global(char* to, T value) {
  *reinterpret_cast<Word<sizeof(T)>*>(to) = reinterpret<Word<sizeof(T)>>(value);
}

// Starts a copy from global to shared memory. It holds no register, so a thread can have its whole
// share of a tile in flight. The bytes are there for this thread after `wait_for_copies`, and for
// others after the next barrier or `sync_warp`.
template <int kBytes>
JAXSCAN_DEVICE void start_copy(char* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes >= 4) {  // cp.async moves 4, 8 or 16 bytes, and only 16 may skip L1.
    const u32 shared = u32(__cvta_generic_to_shared(to));
    const u64 global = __cvta_generic_to_global(from);
    if constexpr (kBytes == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(global),
                   "n"(kBytes)
                   : "memory");
    }
    return;
  }
#endif
  *reinterpret_cast<Word<kBytes>*>(to) = load_global<Word<kBytes>>(from);
}

JAXSCAN_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// The atomics are relaxed, and have device scope. Before sm_70, PTX has no scopes, and a volatile
// access of an aligned word does the same: it bypasses the L1 cache, and does not tear.
#if __CUDA_ARCH__ >= 700
#define JAXSCAN_RELAXED "relaxed.gpu"
#else
#define JAXSCAN_RELAXED "volatile"
#endif

JAXSCAN_DEVICE u32 fetch_increment(u32* counter) { return atomicAdd(counter, 1u); }

JAXSCAN_DEVICE void store_relaxed(u64* to, u64 word) {
  asm volatile("st." JAXSCAN_RELAXED ".global.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(to)),
               "l"(word)
               : "memory");
}

JAXSCAN_DEVICE u64 load_relaxed(const u64* from) {
  u64 word;
  asm volatile("ld." JAXSCAN_RELAXED ".global.u64 %0, [%1];"
               : "=l"(word)
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return word;
}

// Sleeps between polls, so that waiting warps leave the issue slots and the L2 to those that work.
JAXSCAN_DEVICE void back_off() {
#if __CUDA_ARCH__ >= 700
  __nanosleep(100);
#endif
}

JAXSCAN_DEVICE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

JAXSCAN_DEVICE float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

JAXSCAN_DEVICE u16 narrow_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

JAXSCAN_DEVICE u16 narrow_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return u16(BFloat16::narrow(value));
#endif
}

// Each of these two narrows a pair of floats into one word, with one instruction.
JAXSCAN_DEVICE u32 narrow_float16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return narrow_float16(low) | u32(narrow_float16(high)) << 16;
#endif
}

JAXSCAN_DEVICE u32 narrow_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return narrow_bfloat16(low) | u32(narrow_bfloat16(high)) << 16;
#endif
}

// Each of these two is one instruction, and flushes subnormal floats. The first errs by up to 2
// ulp. So does the second, except between 0.5 and 2, where its absolute error is up to 2^-22.
JAXSCAN_DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JAXSCAN_DEVICE float approximate_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jaxscan::cuda
