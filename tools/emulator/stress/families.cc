// Between them these have several columns, 16-bit floats, a step that reads the next one, and a
// reduction that commutes. Each is exact, so it must match its loop.
#include "core/operators/recurrence.h"
#include "core/operators/reduction.h"
#include "stress/instances.h"
#include "stress/interval.h"

namespace jaxscan::emulator {

std::vector<Subject> family_subjects() {
  Subject interval = make_subject<Interval, false>("interval", Data::kIntervals);
  link_slabs<Interval, 3, 1>(interval);
  link_panels<Interval>(interval);

  using Adjoint = RecurrenceAdjoint<u32>;
  Subject adjoint = make_subject<Adjoint, false>("recurrence_adjoint", Data::kExact);
  link_slabs<Adjoint, 1, 1>(adjoint);
  link_panels<Adjoint>(adjoint);

  using Extremum = IndexedReduceExtremum<float>;
  Subject extremum = make_subject<Extremum, false>("indexed_reduce_extremum", Data::kExact);
  link_slabs<Extremum, 1, 4>(extremum);
  link_reductions<Extremum>(extremum);
  return {interval, adjoint, extremum};
}

}  // namespace jaxscan::emulator
