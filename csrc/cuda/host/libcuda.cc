// Opens the real driver. Opening it and asking its version initialise nothing, and create no
// context.
#include <dlfcn.h>

#include <optional>

#include "cuda/host/driver.h"

namespace jaxscan::cuda {
namespace {

std::optional<Driver> open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return std::nullopt;
  Driver functions;
#define JAXSCAN_FIND(name, ...)                                                       \
  functions.name = reinterpret_cast<decltype(functions.name)>(dlsym(library, #name)); \
  if (!functions.name) return std::nullopt;
  JAXSCAN_DRIVER_FUNCTIONS(JAXSCAN_FIND)
#undef JAXSCAN_FIND
  return functions;
}

}  // namespace

const Driver* find_driver() {
  static const std::optional<Driver> functions = open_driver();
  return functions ? &*functions : nullptr;
}

}  // namespace jaxscan::cuda
