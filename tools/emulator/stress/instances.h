// Links instances of the families into a subject. Their tiles are small, so that short inputs have
// many. trial.cc draws the schedules that lead to them.
#pragma once

#include "cuda/kernels/long_lines.h"
#include "cuda/kernels/panels.h"
#include "cuda/kernels/reductions.h"
#include "cuda/kernels/rows.h"
#include "stress/subject.h"

namespace jaxscan::emulator {

#define JAXSCAN_LINK(Family, steps, columns, grain)                    \
  subject.instances[instance_key(#Family, 2, steps, columns, grain)] = \
      image_of(cuda::Family<Segmented<Op>, cuda::Shape<2, 1, steps, columns, grain>>::run)

template <class Op, int kColumns, int kGrain>
void link_slabs(Subject& subject) {
  JAXSCAN_LINK(Rows, 4, kColumns, 1);
  JAXSCAN_LINK(PackedRows, 4, kColumns, kGrain);
  JAXSCAN_LINK(LongLines, 4, kColumns, 1);
}

template <class Op>
void link_panels(Subject& subject) {
  JAXSCAN_LINK(SerialPanels, 3, 1, 1);
  JAXSCAN_LINK(ChainedPanels, 3, 1, 1);
}

template <class Op>
void link_reductions(Subject& subject) {
  JAXSCAN_LINK(RowReductions, 12, 1, 4);
  JAXSCAN_LINK(PanelReductions, 3, 1, 1);
  JAXSCAN_LINK(ChainedPanelReductions, 3, 1, 1);
}

}  // namespace jaxscan::emulator
