// This is the module jaxscan_sass, whose kernels are real cubins. It hands each launch of one to
// Python, where tools/sass executes it.
#include "backend.h"
#include "machine.h"

namespace nb = nanobind;

NB_MODULE(jaxscan_sass, module) {
  using namespace jaxscan::emulator;
  bind_backend(module);
  static auto& executor = *new nb::object;  // It must not be freed after Python has ended.
  module.def("set_executor", [](nb::object given) { executor = given; }, nb::arg().none());

  run_cubin = [](std::string_view cubin, unsigned blocks, int threads, size_t shared_bytes,
                 void** parameters) {
    const nb::gil_scoped_acquire lock;
    constexpr const char* kUses[] = {"operand", "result", "scratch"};
    nb::list buffers;
    for (const Memory::Buffer& buffer : machine.memory.buffers()) {
      const auto address = reinterpret_cast<std::uintptr_t>(buffer.bytes.data());
      buffers.append(nb::make_tuple(kUses[int(buffer.use)], address, buffer.bytes.size()));
    }
    try {
      executor(nb::bytes(cubin.data(), cubin.size()), blocks, threads, shared_bytes,
               reinterpret_cast<std::uintptr_t>(parameters), buffers);
      return true;
    } catch (const nb::python_error& error) {
      machine.fault = error.what();
      return false;
    }
  };
}
