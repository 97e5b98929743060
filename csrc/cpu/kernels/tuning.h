// These parts of a schedule are fixed when a kernel is compiled. Source that is compiled at run
// time may define JAXSCAN_UNROLL_BY and JAXSCAN_TRANSPOSES first.
#pragma once

#include "core/operator.h"

#if defined(JAXSCAN_UNROLL_BY)
#define JAXSCAN_UNROLLED _Pragma("GCC unroll kUnroll")
#else
#define JAXSCAN_UNROLL_BY 0
#define JAXSCAN_UNROLLED
#endif

namespace jaxscan::cpu {
namespace {

constexpr int kUnroll = JAXSCAN_UNROLL_BY;  // With 0, each loop chooses for itself.

// This says whether long rows are scanned in transposed squares (squares.h).
template <class Op>
constexpr bool kTransposes =
#if defined(JAXSCAN_TRANSPOSES)
    JAXSCAN_TRANSPOSES;
#else
    kIsCostly<Op>;
#endif

}  // namespace
}  // namespace jaxscan::cpu
