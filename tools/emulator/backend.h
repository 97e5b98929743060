// Both Python modules of the emulator have these bindings, each with a machine of its own.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxscan::emulator {

void bind_backend(nanobind::module_& module);

}  // namespace jaxscan::emulator
