// Binds the functions that every back end's module has. jaxscan/_runtime/backends.py has the
// matching protocol.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "ffi/call.h"

namespace jaxscan::ffi {

namespace nb = nanobind;

// The keys are XLA's names for the stages.
using Handlers = std::map<std::string, XLA_FFI_Handler*>;

// This maps each slot that is present to its type and shape.
using ArraySpecs = std::map<int, std::pair<std::string, std::vector<i64>>>;

inline View view_of(const Signature& signature, const ArraySpecs& specs, std::span<const i64> axes,
                    std::span<const i64> windows) {
  std::vector<Array> arrays(signature.size);
  for (const auto& [slot, spec] : specs) {
    const bool is_result =
        0 <= slot && slot < signature.size && is_output(signature.slots[slot].role);
    place(signature, slot, {dtype_named(spec.first), spec.second}, is_result, arrays);
  }
  return make_view(signature, std::move(arrays), axes, windows);
}

using Flags = std::map<std::string, bool>;

inline Options options_of(const Flags& flags) {
#define JAXSCAN_READ_FLAG(name) flags.contains(#name) && flags.at(#name),
  return {JAXSCAN_OPTIONS(JAXSCAN_READ_FLAG)};
#undef JAXSCAN_READ_FLAG
}

// Lists each slot's name and the types that it accepts. The first needs no conversion.
inline auto describe_slots(const Signature& signature) {
  std::vector<std::pair<std::string, std::vector<std::string>>> slots;
  for (const std::string& name : operand_names(signature)) {
    const Slot& slot = signature.slots[slots.size()];
    std::vector<std::string> types{name_of(slot.type)};
    for (int type = 0; type <= int(DType::kC128); ++type) {
      if (converts(slot.role, slot.type, DType(type))) types.push_back(name_of(DType(type)));
    }
    slots.emplace_back(name, types);
  }
  return slots;
}

// Returns the fields of `PlanSummary` in jaxscan/_tuning/plan.py.
inline nb::dict describe_plan(const Signature& signature, const View& view,
                              const PlanSummary& summary) {
  const Schedule& schedule = summary.schedule;
  nb::list dims;
  for (const Dim& dim : view.dims) dims.append(nb::make_tuple(dim.extent, dim.along, dim.strides));
  nb::dict plan;
  plan["dims"] = dims;
  plan["schedule"] = nb::make_tuple(int(schedule.strategy), schedule.tile, int(schedule.lanes),
                                    schedule.threads, schedule.vector, int(schedule.family));
  plan["line_groups"] = summary.line_groups;
  plan["tiles"] = summary.tiles;
  plan["scratch_bytes"] = summary.scratch_bytes;
  plan["rereads"] = schedule.strategy == Strategy::kTwoPass && !signature.reduces;
  plan["can_transpose"] = summary.can_transpose;
  plan["error"] = summary.error;
  plan["instance"] = summary.instance;
  plan["resident_blocks"] = summary.resident_blocks;
  return plan;
}

// Lists the public names of an enum's values, in order.
inline nb::list choices(const auto& names) {
  nb::list all;
  all.append(nb::none());
  for (const char* name : names) all.append(name);
  return all;
}

// `kernels()` lists the back end's kernels, and `summarise(name, type, view, options, schedule,
// cores)` asks its planner.
inline void bind_backend(nb::module_& module, const Handlers& handlers, auto kernels,
                         auto summarise) {
  module.attr("jaxlib_version") = JAXSCAN_JAXLIB_VERSION;
  module.attr("strategies") = choices(kStrategyNames);
  module.attr("lanes") = choices(kLanesNames);
  module.attr("families") = choices(kFamilyNames);
  module.def("handler", [=] {
    nb::dict stages;
    for (const auto& [stage, handler] : handlers) {
      stages[stage.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return stages;
  });
  module.def("generated_calls", [] { return generated_calls.load(); });
  module.def("family_calls", [] { return family_calls.load(); });
  module.def("slots", [=](std::string_view name, std::string_view type) {
    return describe_slots(find_kernel(kernels(), name, dtype_named(type)).signature);
  });
  module.def("plan", [=](std::string_view name, std::string_view type, const ArraySpecs& arrays,
                         const std::vector<i64>& axes, const std::vector<i32>& schedule,
                         const std::vector<i64>& windows, int cores, const Flags& flags) {
    const auto& kernel = find_kernel(kernels(), name, dtype_named(type));
    const View view = view_of(kernel.signature, arrays, axes, windows);
    return describe_plan(kernel.signature, view,
                         summarise(name, dtype_named(type), view, options_of(flags),
                                   Schedule::decode(schedule), cores));
  });
}

}  // namespace jaxscan::ffi
