// This is the module jaxscan_emulator, whose kernels are built by the host compiler.
#include "backend.h"

NB_MODULE(jaxscan_emulator, module) { jaxscan::emulator::bind_backend(module); }
