// This is a libcuda.so.1 that loads images and runs nothing. Like a driver, it refuses an image
// that does not suit its GPU or its version. It is compiled against NVIDIA's cuda.h, so its
// functions have the real names and parameters, and csrc/cuda/host/driver.h is checked against them
// here.
#include <cuda.h>
#include <elf.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <type_traits>

#include "cuda/host/driver.h"

namespace {

// This says whether two parameters are passed alike. jaxscan writes an enum as an int.
template <class Ours, class Theirs>
constexpr bool kAlike =
    std::is_same_v<Ours, Theirs> ||
    (std::is_same_v<Ours, int> && std::is_enum_v<Theirs> && sizeof(Theirs) == 4);

template <class... Ours, class... Theirs>
constexpr bool matches(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (kAlike<Ours, Theirs> && ...);
}

#define CHECK(name, ...) static_assert(matches(jaxscan::cuda::Driver{}.name, &::name));
JAXSCAN_DRIVER_FUNCTIONS(CHECK)
static_assert(jaxscan::cuda::kCapabilityMajorAttribute ==
              CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(jaxscan::cuda::kCapabilityMinorAttribute ==
              CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);

// A stream, its context and its device are all one number: the GPU's architecture.
std::uintptr_t current = 0;
std::string image;

}  // namespace

extern "C" {

// Tests set the first, and read the second: such as "sm_90 13", for the target and CUDA's major
// version.
int mock_driver_version = 0;
char mock_last_image[32];

CUresult cuDriverGetVersion(int* version) {
  *version = mock_driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuGetErrorString(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(stream);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  current = reinterpret_cast<std::uintptr_t>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  current = 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  *id = reinterpret_cast<std::uintptr_t>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = CUdevice(current);
  return current ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? device / 10 : device % 10;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule*, const void* data) {
  const auto& header = *static_cast<const Elf64_Ehdr*>(data);
  const auto* text = static_cast<const char*>(data);
  const bool is_cubin = header.e_machine == EM_CUDA;
  image = is_cubin ? std::string(text, header.e_shoff) : std::string(text);
  int architecture, major = 0, minor = 0;
  if (const size_t release = image.find("release "); release != image.npos) {
    std::sscanf(&image[release], "release %d.%d", &major, &minor);
  }
  if (is_cubin) {
    // Before version 8 of the format, the compiler's version was in the header and not in a note,
    // and the architecture was a byte lower.
    const bool is_old = header.e_ident[EI_ABIVERSION] < 8;
    if (is_old) major = header.e_version / 10;
    architecture = header.e_flags >> (is_old ? 0 : 8) & 0xff;
    if (major > mock_driver_version / 1000) return CUDA_ERROR_INVALID_IMAGE;
    if (architecture / 10 != int(current / 10)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  } else {
    std::sscanf(&image[image.find(".target")], ".target sm_%d", &architecture);
    if (1000 * major + 10 * minor > mock_driver_version) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  if (architecture > int(current)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  std::snprintf(mock_last_image, sizeof(mock_last_image), "%s_%d %d", is_cubin ? "sm" : "compute",
                architecture, major);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(current);
  const bool found = image.find(name + std::string(1, '\0')) != image.npos ||
                     image.find(name + std::string("(")) != image.npos;
  return found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, size_t, CUstream) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream, void**, void**) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
}
