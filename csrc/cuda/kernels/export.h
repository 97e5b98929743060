// Chooses the kernel that a source compiles: the general one, or the instance of a family that the
// planner has asked for (host/family_plan.cc).
//
// A kernel is a class with a static function `run`, the number of its operands in kSlots, and its
// launch bounds: kBlocks blocks of kThreads threads must fit on a multiprocessor.
#pragma once

#if defined(JAXSCAN_FAMILY)
#include "cuda/kernels/long_lines.h"
#include "cuda/kernels/panels.h"
#include "cuda/kernels/reductions.h"
#include "cuda/kernels/rows.h"
#include "cuda/thread/logsumexp.h"
#else
#include "cuda/kernels/general.h"
#endif

namespace jaxscan::cuda {

template <class Op>
#if defined(JAXSCAN_FAMILY)
using KernelOf = JAXSCAN_FAMILY<Coarsened<Op>, Shape<JAXSCAN_SHAPE>>;
#else
using KernelOf = General<Op>;
#endif

}  // namespace jaxscan::cuda
