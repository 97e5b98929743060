// A source includes this to compile a built-in operator again, with the settings of
// kernels/tuning.h.
#pragma once

#include "cpu/kernels/make_kernel.h"

#define JAXSCAN_EXPORT(Op)                                                        \
  extern "C" __attribute__((visibility("default"))) const Kernel jaxscan_kernel = \
      make_kernel<Op>("rebuilt");
