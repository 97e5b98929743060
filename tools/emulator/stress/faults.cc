// Usage: faults FAULT [BARRIER]
//
// Plants a fault in the real kernel, runs random trials, and fails as soon as one of them notices.
// The kernel's source is not edited. Each fault is in a wrapper around one of the calls that it or
// its launch code makes to CUDA, or else in the operator.
//
// The fault "none" should pass. It prints where the kernels' barriers and warp syncs are, and
// "missing-barrier" takes one of those places as BARRIER.
#include <cstdio>
#include <set>
#include <string_view>

#include "cuda/port.h"
#include "machine.h"

namespace jaxscan::emulator {

std::string_view planted, missing_barrier;
std::set<std::string_view> barriers_met;

void faulty_barrier(std::string_view place_in_source) {
  if (planted == "none") barriers_met.insert(place_in_source);
  if (place_in_source == missing_barrier) return;
  if (planted == "divergent-barrier" && place.thread == 0) return;
  if (planted == "harmless-race") {
    volatile char* byte = place.shared;
    *byte = *byte;
  }
  barrier();
}

void faulty_sync_warp(u32 mask, std::string_view place_in_source) {
  if (planted == "none") barriers_met.insert(place_in_source);
  if (place_in_source == missing_barrier || (planted == "absent-lane" && place.thread == 5)) return;
  cuda::sync_warp(mask);
}

u32 faulty_shuffle_up(u32 mask, u32 value, int distance) {
  if (planted == "mask-without-own-lane") mask >>= 1;
  if (planted == "mask-without-source") mask = place.thread % 32 < 16 ? 0xffff : 0xffff0000;
  return cuda::shuffle_up(mask, value, distance);
}

u32 faulty_vote(u32 mask, bool yes) {
  return cuda::vote(planted == "unequal-masks" && place.thread == 0 ? 3 : mask, yes);
}

void faulty_wait_for_copies() {
  if (planted != "missing-wait") cuda::wait_for_copies();
}

template <int kBytes>
void faulty_start_copy(char* to, const char* from) {
  cuda::start_copy<kBytes>(to, from + (planted == "misaligned-load" && kBytes == 16 ? 8 : 0));
}

template <class T>
void faulty_store_global(char* to, T value) {
  cuda::store_global(to + (planted == "buffer-overrun" ? sizeof(T) : 0), value);
}

char* faulty_shared_memory() { return place.shared - (planted == "shared-overrun" ? 16 : 0); }

u32 faulty_fetch_increment(u32* counter) {
  return planted == "ticket-from-block-index" ? place.block : cuda::fetch_increment(counter);
}

}  // namespace jaxscan::emulator

#define JAXSCAN_QUOTE(line) #line
#define JAXSCAN_LINE(line) JAXSCAN_QUOTE(line)
#define barrier() emulator::faulty_barrier(__FILE__ ":" JAXSCAN_LINE(__LINE__))
#define sync_warp(mask) emulator::faulty_sync_warp(mask, __FILE__ ":" JAXSCAN_LINE(__LINE__))
#define shuffle_up emulator::faulty_shuffle_up
#define vote emulator::faulty_vote
#define wait_for_copies emulator::faulty_wait_for_copies
#define start_copy emulator::faulty_start_copy
#define store_global emulator::faulty_store_global
#define shared_memory emulator::faulty_shared_memory
#define fetch_increment emulator::faulty_fetch_increment

#include "cuda/host/plan.h"
#include "stress/instances.h"
#include "stress/interval.h"
#include "stress/trial.h"

namespace jaxscan::emulator {
namespace {

struct FaultyInterval : Interval {
  // Only the total of several tiles is this long, so a swap is in the upper levels of a tree.
  u64 combine(u64 earlier, u64 later) const {
    const bool swaps = planted == "swapped-operands" && u32(later) - u32(later >> 32) > 1000;
    return swaps ? Interval::combine(later, earlier) : Interval::combine(earlier, later);
  }
};

void plant_in_driver() {
  static const cuda::Driver real = driver_functions;
  driver_functions.cuMemsetD8Async = [](u64 address, u8 value, size_t bytes, cuda::Stream stream) {
    if (planted == "uncleared-scratch") bytes = cuda::kTicketBytes;
    return real.cuMemsetD8Async(address, value, bytes, stream);
  };
  driver_functions.cuLaunchKernel = [](cuda::Function function, u32 grid_x, u32 grid_y, u32 grid_z,
                                       u32 block_x, u32 block_y, u32 block_z, u32 shared_bytes,
                                       cuda::Stream stream, void** parameters, void** extra) {
    if (planted == "unloaded-kernel") function = nullptr;
    if (planted == "large-grid") grid_y = 65536;
    if (planted == "large-block") block_x += 1024;
    if (planted == "large-shared-memory") shared_bytes += 48 << 10;
    return real.cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                               shared_bytes, stream, parameters, extra);
  };
}

}  // namespace
}  // namespace jaxscan::emulator

int main(int count, char** arguments) {
  using namespace jaxscan::emulator;
  if (count < 2) return 2;
  planted = arguments[1];
  if (count > 2) missing_barrier = arguments[2];
  plant_in_driver();
  machine.resident_blocks = 4;
  try {
    Subject subject = make_subject<FaultyInterval>("interval", Data::kIntervals);
    link_slabs<FaultyInterval, 1, 2>(subject);
    link_panels<FaultyInterval>(subject);
    for (int seed = 0; seed < 100; ++seed) {
      run_trial(subject, seed, 5000);
      run_family_trial(subject, seed, 5000);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  for (std::string_view place_in_source : barriers_met) std::puts(place_in_source.data());
}
