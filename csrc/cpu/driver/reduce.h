// Runs a reduction's kernel over a view.
#pragma once

#include "core/schedule.h"
#include "core/view.h"
#include "cpu/driver/threads.h"
#include "cpu/kernel.h"

namespace jaxscan::cpu {

PlanSummary summarise_reduction(const Kernel& kernel, const View& view, const Schedule& schedule,
                                int threads);

// Throws std::invalid_argument.
void reduce(const Kernel& kernel, const View& view, const Options& options,
            const Schedule& schedule, const Pool& pool);

}  // namespace jaxscan::cpu
