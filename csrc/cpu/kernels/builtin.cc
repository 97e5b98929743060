// cmake/cpu.cmake compiles this once for each instruction set and group of built-in operators.
#include JAXSCAN_BUILTINS_HEADER
#include "cpu/kernels/make_kernel.h"

namespace jaxscan::cpu {

#define JAXSCAN_DEFINE(name, header, Op)                                 \
  template <>                                                            \
  Kernel builtin_kernel<InstructionSet::JAXSCAN_INSTRUCTION_SET, Op>() { \
    return make_kernel<Op>(name);                                        \
  }
JAXSCAN_BUILTINS(JAXSCAN_DEFINE)

}  // namespace jaxscan::cpu
