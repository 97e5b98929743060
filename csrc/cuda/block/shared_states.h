// The warps of a family's block pass states to each other through this array in shared memory.
#pragma once

#include "cuda/parameters.h"
#include "cuda/thread/accesses.h"

namespace jaxscan::cuda {

// The flags lie apart from the payloads, so that a kernel which knows them can leave them out.
template <class State>
struct SharedStates {
  using Payload = decltype(State::second);

  const Grid& grid;

  JAXSCAN_DEVICE void put(int index, const State& state, bool with_flag = true) const {
    if (with_flag) flags()[index] = state.first;
    store_shared(payload(index), state.second);
  }

  JAXSCAN_DEVICE State get(int index, bool with_flag = true) const {
    return {with_flag && flags()[index] != 0, load_shared<Payload>(payload(index))};
  }

  // Returns where the warps' own parts of shared memory start.
  JAXSCAN_DEVICE char* end() const {
    return shared_memory() + end_of_states(grid.shared_states, sizeof(Payload));
  }

 private:
  JAXSCAN_DEVICE char* flags() const { return shared_memory() + kTicketRoom; }

  JAXSCAN_DEVICE char* payload(int index) const {
    return shared_memory() + (end_of_states(grid.shared_states, 0) + index * int(sizeof(Payload)));
  }
};

}  // namespace jaxscan::cuda
