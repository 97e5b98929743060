# Registers the built-in operators, which are compiled when the package is built. Each line has the
# name that Python asks for, the C++ template, its header in csrc/core/operators, and its types.
set(real float32 float64)
set(inexact ${real} complex64 complex128)
set(ordered ${real} int32 int64)
set(wrapping uint32 uint64)  # Arithmetic on signed integers uses these too, as they wrap around.

add_builtin(sum Sum cumulative.h ${inexact} ${wrapping})
add_builtin(product Product cumulative.h ${inexact} ${wrapping})
add_builtin(logsumexp Logsumexp cumulative.h ${real})
add_builtin(extremum Extremum extremum.h ${ordered})
add_builtin(indexed_extremum IndexedExtremum extremum.h ${ordered})
add_builtin(recurrence Recurrence recurrence.h ${inexact} ${wrapping})
add_builtin(recurrence_adjoint RecurrenceAdjoint recurrence.h ${inexact})
add_builtin(reduce_sum ReduceSum reduction.h ${inexact} ${wrapping})
add_builtin(reduce_mean ReduceMean reduction.h ${inexact})
add_builtin(reduce_product ReduceProduct reduction.h ${inexact} ${wrapping})
add_builtin(reduce_norm ReduceNorm reduction.h ${real})
add_builtin(reduce_logsumexp ReduceLogsumexp reduction.h ${real})
add_builtin(reduce_extremum ReduceExtremum reduction.h ${ordered})
add_builtin(indexed_reduce_extremum IndexedReduceExtremum reduction.h ${ordered})
