// This is the module jaxscan_native.cuda, which holds the CUDA handlers. It has no GPU code and
// links to no library of NVIDIA's, so it builds with no toolkit and loads with no driver.
#include "ffi/cuda_backend.h"

namespace jaxscan::ffi {
namespace {

template <void (*kStage)(const Call&, cuda::Stream)>
xf::Error run_stage(cuda::Stream stream, xf::RemainingArgs operands, xf::RemainingRets results,
                    xf::Dictionary attributes) {
  return report_errors([&] { kStage({operands, results, attributes}, stream); });
}

using StreamContext = xf::PlatformStream<cuda::Stream>;

XLA_FFI_DEFINE_HANDLER(
    kInitialize, run_stage<initialize_on_cuda>,
    xf::Ffi::BindInitialize().Ctx<StreamContext>().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER(kExecute, run_stage<execute_on_cuda>,
                       xf::Ffi::Bind().Ctx<StreamContext>().RemainingArgs().RemainingRets().Attrs(),
                       {xf::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jaxscan::ffi

NB_MODULE(cuda, module) {
  using namespace jaxscan::ffi;
  bind_cuda_backend(module, {{"initialize", kInitialize}, {"execute", kExecute}});
}
