// Lists the flags that kernels read at run time, where they cost no instantiations. `Options` in
// jaxscan/_runtime/launch.py has the same names, which are those of the call's attributes.
#pragma once

#define JAXSCAN_OPTIONS(X)                                                   \
  X(reverse)     /* The scan runs from the last step to the first. */        \
  X(exclusive)   /* A step's result is the state before it. */               \
  X(minimum)     /* An extremum is the least value, and not the greatest. */ \
  X(is_unsigned) /* Signed integers are compared as unsigned ones. */        \
  X(ignore_nan)  /* NaNs are skipped. */                                     \
  X(ties_first)  /* The first of equal extrema wins, and not the last. */    \
  X(magnitude)   /* A reduction takes |x| in place of x. */

namespace jaxscan {

struct Options {
#define JAXSCAN_DECLARE_OPTION(name) bool name;
  JAXSCAN_OPTIONS(JAXSCAN_DECLARE_OPTION)
#undef JAXSCAN_DECLARE_OPTION
};

}  // namespace jaxscan
