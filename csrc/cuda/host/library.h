// A library holds one operator's compiled code for each kind of GPU, and loads it into contexts.
// That code is its general kernel, and the instances of families that calls have needed.
//
// Built-in and generated kernels take the same path. Python adds their images as a program is
// lowered, or at import for those that were built ahead. XLA's initialize stage then loads the one
// that suits each GPU. Loading may wait for every kernel that is running, and in the execute stage
// one of those may be a collective that is waiting for this process, so nothing is loaded there.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "cuda/host/driver.h"

namespace jaxscan::cuda {

// This says what an image was compiled for, and with which compiler.
struct Target {
  int architecture;  // It is 10 * major + minor.
  bool is_ptx;       // Otherwise it is machine code, a cubin.
  int cuda_version;  // It is the compiler's, as 1000 * major + 10 * minor.

  // With no driver, whose version is 0, only the GPU counts: it may be in another machine.
  bool runs_on(int gpu_architecture, int driver_version) const;
};

struct Image {
  Target target;
  std::string entry;  // This is the kernel's symbol.
  std::string bytes;
  std::string path{};      // Unless this is empty, the bytes are in this file.
  std::string instance{};  // It is as in `LaunchPlan`, and empty for the general kernel.
};

class Library {
 public:
  // It makes no CUDA call, so programs compile with no driver.
  void add(Image image);

  // Loads whatever is not in this context yet. Throws std::runtime_error.
  void load(const ContextScope& context);

  // Throws std::runtime_error unless `load` has run in this context.
  Function function(const ContextScope& context) const;

  // Returns null unless `load` has put this instance in this context.
  Function find(const ContextScope& context, const std::string& instance) const;

 private:
  struct Loaded {
    size_t images_seen = 0;
    std::map<std::string, Function> functions;  // The keys are instances.
  };

  // Returns the image that suits a GPU best, or null. It stays valid for good.
  const Image* image_for(int architecture, int driver_version, const std::string& instance) const;

  mutable std::mutex mutex_;
  std::deque<Image> images_;
  std::map<u64, Loaded> contexts_;  // Nothing is ever unloaded.
};

}  // namespace jaxscan::cuda
