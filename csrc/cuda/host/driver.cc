#include "cuda/host/driver.h"

#include <stdexcept>
#include <string>

namespace jaxscan::cuda {

const Driver& driver() {
  if (const Driver* found = find_driver()) return *found;
  throw std::runtime_error("there is no NVIDIA driver for CUDA 12 or later on this machine.");
}

int driver_version() {
  int version = 0;
  // A toolkit's stub library has every function, and fails in each.
  const Driver* found = find_driver();
  return found && found->cuDriverGetVersion(&version) == 0 ? version : 0;
}

void check(Status status) {
  if (status == 0) return;
  const char *name = nullptr, *text = nullptr;
  driver().cuGetErrorName(status, &name);
  driver().cuGetErrorString(status, &text);
  throw std::runtime_error(name && text ? std::string(name) + ": " + text
                                        : "CUDA error " + std::to_string(status));
}

ContextScope::ContextScope(Stream stream) {
  check(driver().cuStreamGetCtx(stream, &context_));
  check(driver().cuCtxPushCurrent_v2(context_));
}

ContextScope::~ContextScope() { driver().cuCtxPopCurrent_v2(&context_); }

u64 ContextScope::id() const {
  u64 id;
  check(driver().cuCtxGetId(context_, &id));
  return id;
}

int ContextScope::architecture() const {
  int device, major, minor;
  check(driver().cuCtxGetDevice(&device));
  check(driver().cuDeviceGetAttribute(&major, kCapabilityMajorAttribute, device));
  check(driver().cuDeviceGetAttribute(&minor, kCapabilityMinorAttribute, device));
  return 10 * major + minor;
}

}  // namespace jaxscan::cuda
