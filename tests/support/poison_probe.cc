// A loop kernel that copies its scratch to its results, for tests/api/test_poison.py. Array 0 is
// the operand. Arrays 1 and 2 are results with one row of kRowBytes for each box. It writes no
// other.
#include "cpu/driver/poison.h"
#include "cpu/loop/kernel.h"

namespace jaxscan::cpu {

constexpr int kRowBytes = 64;

static void copy_scratch(const LoopShape&, char* const* arrays, u32 box, char* scratch) {
  std::memcpy(arrays[1] + box * kRowBytes, scratch, kRowBytes);
  std::memset(scratch, 0, kRowBytes);  // The next box must not see this.
  std::memcpy(arrays[2] + box * kRowBytes, allocate_scratch(kRowBytes).get(), kRowBytes);
}

extern "C" const LoopKernel jaxscan_loop = {kRowBytes, 0, copy_scratch};

}  // namespace jaxscan::cpu
