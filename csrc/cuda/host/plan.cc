#include "cuda/host/plan.h"

#include <algorithm>
#include <cstdint>

namespace jaxscan::cuda {
namespace {

// Returns the bytes between neighbours in a flat index over dimensions [first, end), or kUneven.
i64 even_stride(const View& view, int slot, int first, int end) {
  const i64 stride = first == end ? 0 : view.dims[end - 1].strides[slot];
  return is_even(view, slot, first, end, stride) ? stride * view.arrays[slot].element_bytes()
                                                 : kUneven;
}

}  // namespace

bool is_even(const View& view, int slot, int first, int end, i64 stride) {
  for (int d = end - 1; d >= first; stride *= view.dims[d--].extent) {
    if (view.dims[d].extent > 1 && view.dims[d].strides[slot] != stride) return false;
  }
  return true;
}

LaunchPlan describe_view(const Kernel& kernel, View& view) {
  const int rank = int(view.dims.size());
  if (rank > kMaxDims) throw std::invalid_argument("the operands have too many dimensions");
  LaunchPlan plan{};
  Grid& grid = plan.grid;
  // The dimensions keep their order, and so do the steps.
  const auto steps = std::stable_partition(view.dims.begin(), view.dims.begin() + view.axis,
                                           [](const Dim& dim) { return !dim.along; });
  grid.first_step_dim = int(steps - view.dims.begin());
  grid.first_column_dim = view.axis + 1;
  grid.lines = view.elements(0, grid.first_step_dim);
  grid.length = view.length();
  grid.inner = view.elements(view.axis + 1, rank);
  grid.dims = rank;
  for (int d = 0; d < rank; ++d) {
    grid.extents[d] = view.dims[d].extent;
    grid.reciprocals[d] = ~0ull / view.dims[d].extent;
  }
  plan.buffers.resize(view.arrays.size());
  for (int slot = 0; slot < int(plan.buffers.size()); ++slot) {
    const Slot& declared = kernel.signature.slots[slot];
    Buffer& buffer = plan.buffers[slot];
    buffer.data = static_cast<char*>(view.arrays[slot].data);
    buffer.type = view.arrays[slot].type;
    buffer.element_bytes = view.arrays[slot].element_bytes();
    const auto address = reinterpret_cast<std::uintptr_t>(buffer.data);
    buffer.word_bytes = u8(widest_word(address | buffer.element_bytes));
    buffer.is_output = is_output(declared.role);
    buffer.reads_next = declared.reads_next;
    for (int d = 0; d < rank; ++d) {
      buffer.strides[d] = view.dims[d].strides[slot] * buffer.element_bytes;
    }
    buffer.step_stride = buffer.strides[view.axis];
    buffer.line_stride = even_stride(view, slot, 0, grid.first_step_dim);
    buffer.column_stride = int(even_stride(view, slot, view.axis + 1, rank));
  }
  return plan;
}

void plan_tree(const Kernel& kernel, int radix_bits, LaunchPlan& plan) {
  Grid& grid = plan.grid;
  grid.tree = {radix_bits};
  if (plan.strategy == Strategy::kSerial) return;
  grid.levels = grid.tree.levels(grid.tiles);
  for (int level = 0; level < grid.levels; ++level) {
    grid.nodes += u32(grid.tree.node(grid.tiles, level));
  }
  if (kernel.checks_range) {
    plan.flag_bytes =
        round_up(i64(grid.line_groups) * grid.tile_columns * i64(sizeof(u64)), kTicketBytes);
  }
  plan.scratch_bytes = kTicketBytes + plan.flag_bytes +
                       i64(grid.line_groups) * grid.nodes * kernel.state.pieces *
                           grid.tile_columns * i64(sizeof(u64));
}

LaunchPlan make_plan(const Kernel& kernel, const View& view, const Options& options,
                     const Schedule& schedule) {
  if (schedule.family <= Family::kGeneral && schedule != Schedule{}) {
    return plan_general(kernel, view, schedule);
  }
  LaunchPlan plan = plan_family(kernel, view, options, schedule);
  if (plan.refusal.empty()) return plan;
  LaunchPlan general = plan_general(kernel, view, {});
  if (schedule.family != Family::kAny) general.refusal = plan.refusal;
  return general;
}

}  // namespace jaxscan::cuda
