// A source includes this to compile one built-in operator, ahead of time (kernels/builtin.cu) or at
// run time. The source defines JAXSCAN_ENTRY as the kernel's symbol.
#pragma once

#include "cuda/kernels/export.h"

#define JAXSCAN_EXPORT(Op) JAXSCAN_EXPORT_KERNEL(JAXSCAN_ENTRY, KernelOf<Segmented<Op>>)
