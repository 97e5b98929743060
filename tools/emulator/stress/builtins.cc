// Between them these have every element size, every kind of operand and the widest states.
#include "core/operators/recurrence.h"
#include "core/operators/reduction.h"
#include "stress/interval.h"
#include "stress/subject.h"

namespace jaxscan::emulator {
namespace {

struct ReducedInterval : Reduction<u64, Adjoining> {
  static constexpr bool kCommutes = false;
};

}  // namespace

std::vector<Subject> builtin_subjects() {
  return {make_subject<Sum<float>>("sum", Data::kRounded),
          make_subject<Recurrence<Complex<double>>>("recurrence", Data::kRounded),
          make_subject<IndexedExtremum<float>>("indexed_extremum", Data::kExact),
          make_subject<RecurrenceAdjoint<u32>>("recurrence_adjoint", Data::kExact),
          make_subject<ReduceSum<float>>("reduce_sum", Data::kRounded),
          make_subject<IndexedReduceExtremum<float>>("indexed_reduce_extremum", Data::kExact),
          make_subject<ReducedInterval>("reduce_interval", Data::kIntervals)};
}

}  // namespace jaxscan::emulator
