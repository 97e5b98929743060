// cmake/cuda.cmake compiles this once for each built-in operator and type.
#include JAXSCAN_OPERATOR_HEADER
#include "cuda/rebuilt.h"

namespace jaxscan::cuda {
JAXSCAN_EXPORT(JAXSCAN_OPERATOR)
}
