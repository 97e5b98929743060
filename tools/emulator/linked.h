// Kernels that are linked into the emulator go through the real loader, as images that hold
// their addresses.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/host/library.h"
#include "cuda/kernels/general.h"
#include "machine.h"

namespace jaxscan::emulator {

template <class... Parameters>
cuda::Image image_of(void (*kernel)(Parameters...)) {
  const auto address = reinterpret_cast<std::uintptr_t>(cuda::make_entry(kernel));
  return {{kArchitecture, false, kCudaVersion}, "", std::to_string(address)};
}

template <class Op>
cuda::Image image_of() {
  return image_of(cuda::General<Segmented<Op>>::run);
}

}  // namespace jaxscan::emulator
