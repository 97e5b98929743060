// Describes the kernels to the host.
#pragma once

#include <string>
#include <vector>

#include "core/signature.h"
#include "cuda/host/library.h"
#include "cuda/state.h"

namespace jaxscan::cuda {

struct Kernel {
  const char* name;
  Signature signature;
  StateSize state;
  bool commutes;                   // See kCommutes in core/operator.h.
  bool is_inlined;                 // None of its functions is so long that the kernel calls it.
  bool checks_range = false;       // See core/range_check.h.
  Library* library = new Library;  // Kernels last as long as the process.
};

// Returns a kernel for a built-in operator, with no image yet.
template <class Op>
Kernel make_kernel(const char* name) {
  return {name,          kSignature<Op>, size_of_state<StateOf<Segmented<Op>>>(),
          kCommutes<Op>, true,           kChecksRange<Op>};
}

const std::vector<Kernel>& builtin_kernels();

// Each of these adds a kernel with no image yet, unless there is one of that name.

// This is for an operator that is compiled against generated.h. Throws std::invalid_argument if
// CUDA could not launch it.
void declare_generated(const std::string& name, std::vector<Slot> slots, StateSize state,
                       bool is_inlined, bool checks_range);

// This is for a loop that is compiled against loop/box.h. It has no signature.
void declare_loop(const std::string& name);

// This is for a built-in operator that is compiled again with other settings.
void declare_variant(const std::string& name, const Kernel& builtin);

}  // namespace jaxscan::cuda
