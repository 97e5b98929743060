// Offers the CUDA back end as a handler for XLA's CPU platform.
#include "backend.h"

#include <mutex>

#include "ffi/cuda_backend.h"
#include "machine.h"

namespace jaxscan::emulator {
namespace {

namespace xf = xla::ffi;
std::mutex in_use;
bool runs_initialize = true;

void attach(Use use, const xf::AnyBuffer& buffer) {
  machine.memory.attach(use, {static_cast<char*>(buffer.untyped_data()), buffer.size_bytes()});
}

xf::Error scan(xf::RemainingArgs operands, xf::RemainingRets results, xf::Dictionary attributes) {
  return ffi::report_errors([&] {
    const ffi::Call call{operands, results, attributes};
    const std::lock_guard lock(in_use);
    // XLA's CPU client has no initialize stage, so it is run here.
    machine.is_executing = false;
    if (runs_initialize) ffi::initialize_on_cuda(call, machine.stream());
    machine.is_executing = true;
    machine.memory.detach_all();
    for (size_t i = 0; i < operands.size(); ++i) attach(Use::kOperand, call.operand(i));
    for (size_t i = 0; i < results.size(); ++i) {
      attach(i + 1 < results.size() ? Use::kResult : Use::kScratch, call.result(i));
    }
    ffi::execute_on_cuda(call, machine.stream());
  });
}

XLA_FFI_DEFINE_HANDLER(kScan, scan, xf::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace

void bind_backend(nanobind::module_& module) {
  using namespace nanobind::literals;
  ffi::bind_cuda_backend(module, {{"execute", kScan}});
  module.def(
      "configure",
      [](std::uint64_t seed, int resident_blocks, bool counts_traffic, int driver_version,
         int architecture, u64 context, bool initializes) {
        const std::lock_guard lock(in_use);
        machine = {seed, resident_blocks, counts_traffic, driver_version, architecture, context};
        runs_initialize = initializes;
      },
      "seed"_a = 0, "resident_blocks"_a = machine.resident_blocks, "counts_traffic"_a = false,
      "driver_version"_a = machine.driver_version, "architecture"_a = machine.architecture,
      "context"_a = machine.context, "initializes"_a = true);
  module.def("traffic", [] {
    const std::lock_guard lock(in_use);
    const auto [arrays, scratch, launches, memsets] = machine.traffic;
    return std::map<std::string, long long>{
        {"arrays", arrays}, {"scratch", scratch}, {"launches", launches}, {"memsets", memsets}};
  });
}

}  // namespace jaxscan::emulator
