// This is the module jaxscan_native.cpu, which holds the CPU handler.
#include "builtins/all.h"
#include "cpu/driver/loop.h"
#include "cpu/driver/plan.h"
#include "cpu/driver/poison.h"
#include "cpu/driver/reduce.h"
#include "cpu/driver/registry.h"
#include "cpu/driver/scan.h"
#include "ffi/bindings.h"
#include "ffi/call.h"
#include "ffi/loop_call.h"
#include "ffi/pool.h"

namespace jaxscan::ffi {
namespace {

// A built-in kernel is there in each instruction set, and `vector` chooses among them.
const cpu::KernelSet& kernel_set_for(std::string_view name, DType type, const Schedule& schedule) {
  const cpu::KernelSet& active = cpu::active_kernel_set();
  if (!schedule.vector || type == DType::kBytes) return active;
  const i64 lane_bytes = active.vector_bytes / find_kernel(active.kernels, name, type).lanes;
  return cpu::kernel_set_with(schedule.vector * lane_bytes);
}

// A result that aliases an operand holds the kernel's input, so it is not poisoned.
void poison_results(const Call& call) {
  for (size_t i = 0; i < call.results.size(); ++i) {
    const xf::AnyBuffer result = call.result(i);
    bool is_aliased = false;
    for (size_t j = 0; j < call.operands.size(); ++j) {
      const xf::AnyBuffer operand = call.operand(j);
      is_aliased |= operand.size_bytes() > 0 && operand.untyped_data() == result.untyped_data();
    }
    if (!is_aliased) cpu::poison_buffer(result.untyped_data(), result.size_bytes());
  }
}

void loop(const Call& call, xf::ThreadPool& pool) {
  const cpu::LoopLimits limits{call.attribute<int64_t>("cost"), call.attribute<int32_t>("threads"),
                               call.attribute<bool>("splits")};
  cpu::run_loop(call.name(), decode_loop(call), limits, wrap_pool(pool));
  ++cpu::active_kernel_set().calls;
  ++generated_calls;
}

xf::Error scan(xf::ThreadPool pool, xf::RemainingArgs operands, xf::RemainingRets results,
               xf::Dictionary attributes) {
  return report_errors([&] {
    const Call call{operands, results, attributes};
    call.check_overlap(call.is_loop());
    if (cpu::is_poison_enabled()) poison_results(call);
    if (call.is_loop()) return loop(call, pool);
    const Schedule schedule = call.schedule();
    const cpu::KernelSet& set = kernel_set_for(call.name(), call.type(), schedule);
    const cpu::Kernel& kernel = call.kernel(set.kernels);
    const auto run = kernel.plain.fold ? cpu::reduce : cpu::scan;
    run(kernel, call.view(kernel.signature), call.options(), schedule, wrap_pool(pool));
    ++set.calls;
    generated_calls += kernel.signature.is_generated();
  });
}

XLA_FFI_DEFINE_HANDLER(
    kScan, scan, xf::Ffi::Bind().Ctx<xf::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

PlanSummary summarise(std::string_view name, DType type, const View& view, const Options&,
                      const Schedule& schedule, int cores) {
  const cpu::Kernel& kernel = find_kernel(kernel_set_for(name, type, schedule).kernels, name, type);
  const auto plan = kernel.plain.fold ? cpu::summarise_reduction : cpu::summarise_scan;
  return plan(kernel, view, schedule, cores);
}

}  // namespace
}  // namespace jaxscan::ffi

NB_MODULE(cpu, module) {
  using namespace jaxscan;
  ffi::bind_backend(
      module, {{"execute", ffi::kScan}}, []() -> auto& { return cpu::active_kernel_set().kernels; },
      ffi::summarise);
  module.attr("max_rank") = std::numeric_limits<int>::max();
  module.attr("max_lanes") = cpu::kMaxLanes;
  module.def("builtin_sources", [] {
    std::map<std::pair<std::string, std::string>, std::pair<std::string, std::string>> sources;
#define JAXSCAN_ADD(name, header, Op) \
  sources[{name, name_of(kSignature<Op>.slots[1].type)}] = {header, #Op};
    JAXSCAN_BUILTINS(JAXSCAN_ADD)
#undef JAXSCAN_ADD
    return sources;
  });
  // The size of scratch depends on the instruction set, and the text of a program must not.
  module.attr("allocates_scratch") = true;
  module.def("describe", [] { return cpu::active_kernel_set().name; });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::KernelSet& set : cpu::kernel_sets()) names.push_back(set.name);
    return names;
  });
  module.def("compiler_flags",
             [](i64 vector_bytes) { return cpu::kernel_set_with(vector_bytes).compiler_flags; });
  module.def("load_kernel", [](const std::string& name, ffi::nb::bytes path) {
    cpu::load_kernel(name, path.c_str());
  });
  module.def("use_instruction_set", cpu::use_kernel_set);
  module.def("calls", [] { return cpu::active_kernel_set().calls.load(); });
}
