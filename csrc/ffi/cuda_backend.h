// This is the part of the CUDA back end that the real module and the emulator's module share.
#pragma once

#include <nanobind/stl/tuple.h>

#include <atomic>

#include "cuda/host/launch.h"
#include "cuda/parameters.h"
#include "ffi/bindings.h"
#include "ffi/call.h"
#include "ffi/loop_call.h"

namespace jaxscan::ffi {

inline std::atomic<i64> cuda_calls = 0;

// XLA runs this on each device before every execution of a program, outside any stream capture.
inline void initialize_on_cuda(const Call& call, cuda::Stream stream) {
  call.kernel(cuda::builtin_kernels()).library->load(cuda::ContextScope(stream));
}

inline void execute_on_cuda(const Call& call, cuda::Stream stream) {
  call.check_overlap();
  const cuda::Kernel& kernel = call.kernel(cuda::builtin_kernels());
  if (call.is_loop()) {
    cuda::run_loop(kernel, decode_loop(call), call.attribute<int32_t>("shared_bytes"),
                   call.attribute<int64_t>("block_bytes"), call.scratch(), stream);
    ++cuda_calls;
    ++generated_calls;
    return;
  }
  const View view = call.view(kernel.signature);
  const Family family =
      cuda::scan(kernel, view, call.options(), call.schedule(), call.scratch(), stream);
  ++cuda_calls;
  family_calls += family != Family::kGeneral;
  generated_calls += kernel.signature.is_generated();
}

// Python names a kernel by its operator and type, and a target by the fields of cuda::Target.
using KernelName = std::pair<std::string, std::string>;
using TargetFields = std::tuple<int, bool, int>;

inline const cuda::Kernel& cuda_kernel(const KernelName& name) {
  return find_kernel(cuda::builtin_kernels(), name.first, dtype_named(name.second));
}

inline cuda::Target target_of(const TargetFields& fields) {
  return {std::get<0>(fields), std::get<1>(fields), std::get<2>(fields)};
}

// A slot is (is_output, is_per_line, bytes, reads_next), and Resets is left out. `scalars` counts
// the wide and the narrow scalars of the state.
inline void declare_generated(const std::string& name,
                              const std::vector<std::tuple<bool, bool, int, bool>>& described,
                              std::pair<int, int> scalars, bool is_inlined, bool checks_range) {
  std::vector<Slot> slots{{Resets::kRole, Resets::kType, false, 1}};
  for (const auto& [is_output, is_per_line, bytes, reads_next] : described) {
    const Role role = is_output ? (is_per_line ? Role::kLineOutput : Role::kOutput)
                                : (is_per_line ? Role::kLineInput : Role::kInput);
    slots.push_back({role, DType::kBytes, reads_next, bytes});
  }
  cuda::declare_generated(name, slots, cuda::size_of_generated_state(scalars.first, scalars.second),
                          is_inlined, checks_range);
}

// jaxscan/_runtime/cuda.py says how the functions that are particular to CUDA are used.
inline void bind_cuda_backend(nb::module_& module, const Handlers& handlers) {
  bind_backend(module, handlers, cuda::builtin_kernels,
               [](std::string_view name, DType type, const View& view, const Options& options,
                  const Schedule& schedule, int) {
                 return cuda::summarise(find_kernel(cuda::builtin_kernels(), name, type), view,
                                        options, schedule);
               });
  module.attr("max_rank") = cuda::kMaxDims;
  module.attr("max_slots") = cuda::kMaxSlots - 1;  // The resets take one.
  module.attr("allocates_scratch") = false;
  module.def("calls", [] { return cuda_calls.load(); });
  module.def("driver_version", cuda::driver_version);
  module.def("builtins", [] {
    std::vector<KernelName> names;
    for (const cuda::Kernel& kernel : cuda::builtin_kernels()) {
      names.emplace_back(kernel.name, name_of(kernel.signature.slots[1].type));
    }
    return names;
  });
  module.def("declare_generated", declare_generated);
  module.def("declare_loop", cuda::declare_loop);
  module.def("declare_variant", [](const std::string& name, const KernelName& builtin) {
    cuda::declare_variant(name, cuda_kernel(builtin));
  });
  module.def("runs_on", [](const TargetFields& target, int architecture) {
    return target_of(target).runs_on(architecture, cuda::driver_version());
  });
  module.def("add_image",
             [](const KernelName& name, const TargetFields& target, const std::string& entry,
                nb::bytes image, const std::string& instance) {
               cuda_kernel(name).library->add(
                   {target_of(target), entry, {image.c_str(), image.size()}, "", instance});
             });
  module.def("add_image_file", [](const KernelName& name, const TargetFields& target,
                                  const std::string& entry, nb::bytes path) {
    cuda_kernel(name).library->add({target_of(target), entry, "", path.c_str()});
  });
  // This does the work of the initialize stage, for tests that have no XLA device to run it.
  module.def("load", [](const KernelName& name, std::uintptr_t stream) {
    cuda_kernel(name).library->load(cuda::ContextScope(reinterpret_cast<cuda::Stream>(stream)));
  });
}

}  // namespace jaxscan::ffi
