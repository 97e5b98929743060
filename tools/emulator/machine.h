// This is the emulated GPU. There is one, and one host thread at a time may use it.
#pragma once

#include <string>

#include "cuda/host/driver.h"
#include "memory.h"

namespace jaxscan::emulator {

// The emulator's kernels claim to be compiled for this GPU, with this CUDA.
inline constexpr int kArchitecture = 90;
inline constexpr int kCudaVersion = 13000;

struct Machine {
  // The order in which blocks start and threads run, and how long blocks stall, follow from this.
  std::uint64_t seed = 0;
  int resident_blocks = 6;
  bool counts_traffic = false;
  int driver_version = kCudaVersion;  // With 0, there is no driver.
  int architecture = kArchitecture;
  u64 context = 1;            // Another number stands for another GPU, with no kernel loaded.
  bool is_executing = false;  // XLA's execute stage is running, so nothing may be loaded.

  Memory memory;
  Traffic traffic{};
  std::string fault;  // This says what went wrong in the last call that failed.

  // Work on any other stream would not be ordered with XLA's.
  cuda::Stream stream() { return reinterpret_cast<cuda::Stream>(this); }
};
extern Machine machine;

// cuda::find_driver returns these. A test may wrap one, to plant a fault in the launch code.
extern cuda::Driver driver_functions;

// Runs a kernel to its end. Returns false, with `machine.fault` set, if it faults or deadlocks.
bool run_grid(const Entry& entry, void** arguments, unsigned blocks, int threads,
              size_t shared_bytes);

// Acts as `run_grid` for a kernel of real machine code. Only sass_module.cc sets it.
inline bool (*run_cubin)(std::string_view cubin, unsigned blocks, int threads, size_t shared_bytes,
                         void** parameters) = nullptr;

}  // namespace jaxscan::emulator
