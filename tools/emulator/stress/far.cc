// Checks index arithmetic past 2^32, a tile at a time. The arrays are reserved, and only the pages
// of the tiles that run are ever touched.
#include <sys/mman.h>

#include "cuda/host/plan.h"
#include "machine.h"
#include "stress/interval.h"
#include "stress/trial.h"

namespace jaxscan::emulator {
namespace {

using Op = Segmented<Interval>;
using Buffers = cuda::Buffers<Op::Operands::kSize>;

u32 number(i64 line, i64 column, i64 step) { return u32(line * 7919 + column * 104729 + step + 1); }

// Resumes a serial scan at one of its tiles.
void one_tile(cuda::Grid grid, Buffers buffers, u32 line_group, u32 index) {
  const cuda::Tile tile(grid, line_group, index);
  const i64 column = tile.first_column() + cuda::ThreadCoord(grid).column;
  const i64 before =
      grid.options.reverse ? grid.length - tile.first_step() - tile.steps : tile.first_step();
  const u32 first = number(tile.first_line(), column, 0);
  cuda::Carry<Op> carry{{true, interval(first, u32(first + before - 1))}};
  cuda::scan_tile(Op{grid.options}, grid, buffers, line_group, index, carry);
}

struct Reserved : std::span<char> {
  explicit Reserved(size_t bytes)
      : span(static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
             bytes) {
    if (data() == MAP_FAILED) throw std::runtime_error("cannot reserve the address space");
  }
  ~Reserved() { munmap(data(), size()); }
  u64& operator[](i64 element) const { return reinterpret_cast<u64*>(data())[element]; }
};

void check_last_group(i64 lines, i64 length, i64 inner, bool reverse) {
  const Reserved x(lines * length * inner * 8), out(x.size()), final(lines * inner * 8);
  std::vector<Array> arrays(Op::Operands::kSize);
  arrays[Interval::X::kSlot] = {DType::kI64, {lines, length, inner}, x.data()};
  arrays[Interval::Out::kSlot] = {DType::kI64, {lines, length, inner}, out.data()};
  arrays[Interval::Final::kSlot] = {DType::kI64, {lines, 1, inner}, final.data()};
  const cuda::Kernel kernel = interval_subject().kernel;
  cuda::LaunchPlan plan = cuda::plan_general(
      kernel, make_view(kernel.signature, arrays, std::vector<i64>{-2}), {Strategy::kSerial});
  cuda::Grid& grid = plan.grid;
  grid.options.reverse = reverse;
  machine.memory.detach_all();
  machine.memory.attach(Use::kOperand, x);
  machine.memory.attach(Use::kResult, out, /*poison=*/false);
  machine.memory.attach(Use::kResult, final, /*poison=*/false);

  const cuda::ContextScope context(machine.stream());
  cuda::Library library;
  library.add(image_of(one_tile));
  library.load(context);

  u32 line_group = grid.line_groups - 1;
  for (u32 index : {0u, grid.tiles / 2, grid.tiles - 1}) {
    // This does not use cuda::Tile, whose arithmetic is under test.
    const auto each_element = [&](auto visit) {
      const i64 top = i64(reverse ? grid.tiles - 1 - index : index) * grid.tile_steps;
      for (i64 line = (lines - 1) / grid.tile_lines * grid.tile_lines; line < lines; ++line) {
        for (i64 at = top; at < std::min(top + grid.tile_steps, length); ++at) {
          for (i64 column = (inner - 1) / grid.tile_columns * grid.tile_columns; column < inner;
               ++column) {
            visit((line * length + at) * inner + column, line, column,
                  reverse ? length - 1 - at : at);
          }
        }
      }
    };
    each_element([&](i64 element, i64 line, i64 column, i64 step) {
      x[element] = interval(number(line, column, step), number(line, column, step));
    });
    void* parameters[] = {&grid, plan.buffers.data(), &line_group, &index};
    cuda::check(cuda::driver().cuLaunchKernel(library.function(context), 1, 1, 1, grid.threads, 1,
                                              1, plan.shared_bytes, machine.stream(), parameters,
                                              nullptr));
    each_element([&](i64 element, i64 line, i64 column, i64 step) {
      const u64 expected = interval(number(line, column, 0), number(line, column, step));
      if (out[element] != expected ||
          (step == length - 1 && final[line * inner + column] != expected)) {
        throw std::runtime_error("element " + std::to_string(element) + " is wrong");
      }
    });
  }
}

}  // namespace

void check_far_tiles() {
  constexpr i64 kHuge = (1ll << 32) + 1001;
  constexpr i64 kShapes[][3] = {{1, kHuge, 1},    {1, kHuge / 2, 3},  {kHuge, 2, 1},
                                {1, 2, kHuge},    {1031, 2053, 2039}, {2039, 2053, 1056},
                                {2, 3, kHuge / 4}};
  for (const auto& [lines, length, inner] : kShapes) {
    for (bool reverse : {false, true}) check_last_group(lines, length, inner, reverse);
  }
}

}  // namespace jaxscan::emulator
