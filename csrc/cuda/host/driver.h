// Declares the part of NVIDIA's driver API that jaxscan calls. The driver is opened at run time, so
// building needs no CUDA toolkit, and one build serves every CUDA version.
// tests/support/mock_driver.cc checks these declarations against cuda.h.
#pragma once

#include <cstddef>

#include "core/base.h"

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace jaxscan::cuda {

using Context = CUctx_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Stream = CUstream_st*;
using Status = int;  // It is a CUresult, where 0 is success.

inline constexpr int kCapabilityMajorAttribute = 75;
inline constexpr int kCapabilityMinorAttribute = 76;

// Each entry is the name that libcuda.so.1 exports, and then the function's parameters.
#define JAXSCAN_DRIVER_FUNCTIONS(X)                                                     \
  X(cuDriverGetVersion, int* version)                                                   \
  X(cuGetErrorName, Status status, const char** name)                                   \
  X(cuGetErrorString, Status status, const char** text)                                 \
  X(cuStreamGetCtx, Stream stream, Context* context)                                    \
  X(cuCtxPushCurrent_v2, Context context)                                               \
  X(cuCtxPopCurrent_v2, Context* context)                                               \
  X(cuCtxGetId, Context context, u64* id)                                               \
  X(cuCtxGetDevice, int* device)                                                        \
  X(cuDeviceGetAttribute, int* value, int attribute, int device)                        \
  X(cuModuleLoadData, Module* module, const void* image)                                \
  X(cuModuleGetFunction, Function* function, Module module, const char* name)           \
  X(cuMemsetD8Async, u64 address, unsigned char value, size_t bytes, Stream stream)     \
  X(cuLaunchKernel, Function function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, \
    u32 block_y, u32 block_z, u32 shared_bytes, Stream stream, void** parameters, void** extra)

struct Driver {
#define JAXSCAN_DECLARE(name, ...) Status (*name)(__VA_ARGS__);
  JAXSCAN_DRIVER_FUNCTIONS(JAXSCAN_DECLARE)
#undef JAXSCAN_DECLARE
};

// Returns null if this machine has no driver for CUDA 12 or later. The emulator replaces it.
const Driver* find_driver();

// Throws std::runtime_error if there is none.
const Driver& driver();

// Returns the newest CUDA that the driver supports, as 1000 * major + 10 * minor, or 0 with no
// driver.
int driver_version();

// Throws std::runtime_error, with the driver's description, unless `status` is success.
void check(Status status);

// Makes a stream's context the thread's current one, for as long as this object lasts.
class ContextScope {
 public:
  explicit ContextScope(Stream stream);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

  // No other context of this process has had this number, or will have it.
  u64 id() const;

  // Returns the compute capability of the context's GPU, as 10 * major + minor.
  int architecture() const;

 private:
  Context context_ = nullptr;
};

}  // namespace jaxscan::cuda
