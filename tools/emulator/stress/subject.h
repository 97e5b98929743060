// A subject is an operator under test: its kernel, and a plain loop over the same operator to
// compare it with.
#pragma once

#include <map>

#include "core/view.h"
#include "cuda/host/registry.h"
#include "linked.h"

namespace jaxscan::emulator {

enum class Data {
  kIntervals,  // Each step is the interval that follows the step before.
  kExact,      // Any grouping of the combines gives the same bits.
  kRounded,
};

struct Subject {
  cuda::Kernel kernel;
  Data data;
  void (*loop)(const View& view, const Options& options);
  // These are its instances of families, by their `instance_key`. Trials take them if it has any.
  std::map<std::string, cuda::Image> instances{};
};

Subject interval_subject();
std::vector<Subject> builtin_subjects();
std::vector<Subject> family_subjects();

// A linked instance reads formats and options at run time, so only these tell it from the others.
inline std::string instance_key(std::string family, int warps, int steps, int columns, int grain) {
  for (int number : {warps, steps, columns, grain}) family += " " + std::to_string(number);
  return family;
}

// This is the `io` of core/operator.h, working directly on the arrays.
struct PlainCursor {
  const View& view;
  const Options& options;
  i64 line;  // This is a flat index over all the other dimensions.
  i64 step;  // This counts in scan order.

  i64 index(i64 ahead = 0) const {
    return options.reverse ? view.length() - 1 - step - ahead : step + ahead;
  }

  char* address(int slot, i64 ahead = 0) const {
    i64 offset = 0, rests[] = {line, index(ahead)};
    for (int d = int(view.dims.size()) - 1; d >= 0; --d) {
      const Dim& dim = view.dims[d];
      offset += rests[dim.along] % dim.extent * dim.strides[slot];
      rests[dim.along] /= dim.extent;
    }
    return static_cast<char*>(view.arrays[slot].data) + offset * size_of(view.arrays[slot].type);
  }

  bool has(auto slot) const { return view.arrays[slot.kSlot].type != DType::kAbsent; }

  template <class Slot>
  auto load(Slot slot, i64 ahead = 0) const -> typename Slot::Type {
    using T = typename Slot::Type;
    if (!has(slot)) return T{};
    const char* from = address(Slot::kSlot, ahead);
    if constexpr (kSame<T, float>) {
      if (view.arrays[Slot::kSlot].type == DType::kBF16) {
        return BFloat16::widen(u32(*reinterpret_cast<const u16*>(from)));
      }
    }
    return *reinterpret_cast<const T*>(from);
  }

  template <class Slot>
  void store(Slot slot, typename Slot::Type value) const {
    if (!has(slot)) return;
    if constexpr (kSame<decltype(value), float>) {
      if (view.arrays[Slot::kSlot].type == DType::kBF16) {
        *reinterpret_cast<u16*>(address(Slot::kSlot)) = u16(BFloat16::narrow(value));
        return;
      }
    }
    *reinterpret_cast<decltype(value)*>(address(Slot::kSlot)) = value;
  }

  auto load_next(auto slot) const { return load(slot, !is_last()); }
  bool is_last() const { return step == view.length() - 1; }
  bool reaches_last() const { return is_last(); }
  bool reset() const { return load(Resets{}); }
  auto position(auto like) const { return decltype(like)(index()); }
  static auto splat(auto state) { return state; }
};

template <class Op>
void run_loop(const View& view, const Options& options) {
  const Op op{options};
  for (i64 line = 0; line < view.elements() / view.length(); ++line) {
    PlainCursor io{view, options, line, 0};
    bool present = io.has(typename Op::Initial{});
    auto state = present ? op.load_initial(io) : op.identity(io);
    for (; io.step < view.length(); ++io.step, present = true) {
      const auto before = io.reset() && !Op::kStoresBefore ? op.identity(io) : state;
      state = present && !io.reset() ? op.combine(state, op.load(io)) : op.load(io);
      op.store(io, stores_before<Op>(options) ? before : state);
      if (io.is_last()) op.store_final(io, state);
    }
  }
}

// Without kHasGeneral, a call for which no instance is linked must not be launched.
template <class Op, bool kHasGeneral = true>
Subject make_subject(const char* name, Data data) {
  const cuda::Kernel kernel = cuda::make_kernel<Op>(name);
  if constexpr (kHasGeneral) {
    kernel.library->add(image_of<Op>());
  } else {
    kernel.library->add(image_of(+[](int) {}));
  }
  kernel.library->load(cuda::ContextScope(machine.stream()));
  return {kernel, data, run_loop<Op>};
}

}  // namespace jaxscan::emulator
