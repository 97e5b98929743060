#include "stress/interval.h"

#include "stress/subject.h"

namespace jaxscan::emulator {

Subject interval_subject() { return make_subject<Interval>("interval", Data::kIntervals); }

}  // namespace jaxscan::emulator
