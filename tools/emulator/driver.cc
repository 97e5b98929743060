// Implements the driver's functions, with CUDA's limits. Work is done before they return.
#include "cuda/host/driver.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "machine.h"

// An image is the path of a host library, whose symbols point to the entries of its kernels. For a
// kernel that is linked into the emulator, it is the address of the entry, in decimal. Where
// `run_cubin` is set, it is a real cubin.
struct CUmod_st {
  void* library;
  const jaxscan::emulator::Entry* linked;
  jaxscan::u64 context;
  std::string cubin{};
};

struct CUfunc_st {
  const jaxscan::emulator::Entry* entry;
  jaxscan::u64 context;
  std::string_view cubin;
};

namespace jaxscan::emulator {
namespace {

using namespace cuda;

constexpr Status kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201,
                 kInvalidHandle = 400, kNotFound = 500, kLaunchFailed = 719;

int pushed_contexts = 0;
// Handles stay valid for good.
auto& modules = *new std::deque<CUmod_st>;
auto& functions = *new std::deque<CUfunc_st>;

Status fail(Status status, const char* fault) {
  machine.fault = fault;
  return status;
}

Status check_context() {
  return pushed_contexts > 0 ? 0 : fail(kInvalidContext, "no context is current");
}

Status check_stream(Stream stream) {
  return stream == machine.stream() ? check_context() : fail(kInvalidHandle, "wrong stream");
}

// A real driver would load, and might then wait for a collective that waits for this process.
Status check_loading() {
  return machine.is_executing ? fail(kInvalidValue, "a kernel is loaded in the execute stage")
                              : check_context();
}

Status cuDriverGetVersion(int* version) {
  *version = machine.driver_version;
  return 0;
}

Status cuGetErrorName(Status, const char** name) {
  *name = "the emulator stopped";
  return 0;
}

Status cuGetErrorString(Status, const char** text) {
  *text = machine.fault.c_str();
  return 0;
}

Status cuStreamGetCtx(Stream stream, Context* context) {
  *context = reinterpret_cast<Context>(machine.context);
  return stream == machine.stream() ? 0 : fail(kInvalidHandle, "wrong stream");
}

Status cuCtxPushCurrent_v2(Context) {
  ++pushed_contexts;
  return 0;
}

Status cuCtxPopCurrent_v2(Context*) {
  --pushed_contexts;
  return 0;
}

Status cuCtxGetId(Context context, u64* id) {
  *id = reinterpret_cast<std::uintptr_t>(context);
  return 0;
}

Status cuCtxGetDevice(int* device) {
  *device = 0;
  return check_context();
}

Status cuDeviceGetAttribute(int* value, int attribute, int) {
  const bool is_major = attribute == kCapabilityMajorAttribute;
  *value = is_major ? machine.architecture / 10 : machine.architecture % 10;
  return 0;
}

// A cubin is an ELF file, which ends with one of its two tables of headers.
std::string copy_cubin(const void* image) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof(header));
  return {static_cast<const char*>(image),
          std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                   header.e_phoff + header.e_phnum * header.e_phentsize)};
}

Status cuModuleLoadData(Module* module, const void* image) {
  if (const Status status = check_loading()) return status;
  const std::string text = static_cast<const char*>(image);
  CUmod_st loaded{nullptr, nullptr, machine.context};
  if (run_cubin) {
    loaded.cubin = copy_cubin(image);
  } else if (!text.starts_with('/')) {
    loaded.linked = reinterpret_cast<const Entry*>(std::stoull(text));
  } else if (!(loaded.library = dlopen(text.c_str(), RTLD_NOW))) {
    return fail(kInvalidImage, dlerror());
  }
  *module = &modules.emplace_back(loaded);
  return 0;
}

Status cuModuleGetFunction(Function* function, Module module, const char* name) {
  if (const Status status = check_loading()) return status;
  const Entry* entry = module->linked;
  if (module->library) {
    const void* symbol = dlsym(module->library, name);
    if (!symbol) return fail(kNotFound, dlerror());
    entry = *static_cast<const Entry* const*>(symbol);
  }
  *function = &functions.emplace_back(CUfunc_st{entry, module->context, module->cubin});
  return 0;
}

Status cuMemsetD8Async(u64 address, unsigned char value, size_t bytes, Stream stream) {
  if (const Status status = check_stream(stream)) return status;
  if (const char* fault = machine.memory.set(reinterpret_cast<void*>(address), value, bytes)) {
    return fail(kInvalidValue, fault);
  }
  ++machine.traffic.memsets;
  machine.traffic.scratch += bytes;
  return 0;
}

Status cuLaunchKernel(Function function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                      u32 block_y, u32 block_z, u32 shared_bytes, Stream stream, void** parameters,
                      void**) {
  if (const Status status = check_stream(stream)) return status;
  if (!function || function->context != machine.context) {
    return fail(kInvalidHandle, "the kernel is not loaded in this context");
  }
  const auto within = [](u32 size, u32 limit) { return size >= 1 && size <= limit; };
  if (!within(grid_x, 0x7fffffff) || !within(grid_y, 65535) || !within(grid_z, 65535)) {
    return fail(kInvalidValue, "the grid is outside CUDA's limits");
  }
  if (!within(block_x, 1024) || !within(block_y, 1024) || !within(block_z, 64) ||
      block_x * block_y * block_z > 1024) {
    return fail(kInvalidValue, "the block is outside CUDA's limits");
  }
  if (shared_bytes > (48 << 10)) {
    return fail(kInvalidValue, "shared memory is outside CUDA's limits");
  }
  if (function->entry && function->entry->parameter_bytes > 4096) {
    return fail(kInvalidValue, "the parameters are outside CUDA's limits");
  }
  if (grid_y * grid_z * block_y * block_z > 1) {
    return fail(kInvalidValue, "the emulator runs only 1-D launches");
  }
  ++machine.traffic.launches;
  const bool ran = function->entry
                       ? run_grid(*function->entry, parameters, grid_x, int(block_x), shared_bytes)
                       : run_cubin(function->cubin, grid_x, int(block_x), shared_bytes, parameters);
  return ran ? 0 : kLaunchFailed;
}

}  // namespace

#define JAXSCAN_NAME(name, ...) name,
constinit Driver driver_functions{JAXSCAN_DRIVER_FUNCTIONS(JAXSCAN_NAME)};

const Entry* register_kernel(const Entry& entry) {
  static auto* entries = new std::deque<Entry>;
  return &entries->emplace_back(entry);
}

}  // namespace jaxscan::emulator

const jaxscan::cuda::Driver* jaxscan::cuda::find_driver() {
  return emulator::machine.driver_version ? &emulator::driver_functions : nullptr;
}
