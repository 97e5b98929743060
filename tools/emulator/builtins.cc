// This is compiled once for each group of built-in operators. It stands for the cubins of a build
// with nvcc.
#include JAXSCAN_BUILTINS_HEADER
#include "core/kernels.h"
#include "cuda/host/registry.h"
#include "linked.h"

namespace jaxscan::emulator {
namespace {

template <class Op>
void add_image(const char* name) {
  const DType type = kSignature<Op>.slots[1].type;
  find_kernel(cuda::builtin_kernels(), name, type).library->add(image_of<Op>());
}

const bool kAdded = [] {
#define JAXSCAN_ADD(name, header, Op) add_image<Op>(name);
  JAXSCAN_BUILTINS(JAXSCAN_ADD)
  return true;
}();

}  // namespace
}  // namespace jaxscan::emulator
