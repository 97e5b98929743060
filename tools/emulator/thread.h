// Declares what a kernel's thread can ask of the emulated machine.
#pragma once

#include <cstddef>
#include <span>

// Generated kernels link to these.
#pragma GCC visibility push(default)
namespace jaxscan::emulator {

// These bytes read as NaN in any float type, and set every flag of a published word.
inline constexpr int kPoison = 0xff;

struct Place {
  int thread;
  unsigned block;
  char* shared;
};
extern Place place;  // It describes the running thread.

enum class Access { kLoad, kStore, kIncrement, kPublish, kPoll };

// Checks and counts an access to global memory, before it is made. A fault does not return.
void announce(Access access, const void* address, int bytes);

void barrier();
bool barrier_or(bool flag);

enum class Meeting { kSync, kVote, kShuffle };
// Waits until every lane in `mask` has come to the same kind of meeting. A vote returns a bit for
// each lane's `value`, and a shuffle returns the `value` of lane `source`.
unsigned meet(Meeting kind, unsigned mask, unsigned value = 0, int source = 0);

// Lets any other thread run.
void yield();
// Sleeps until something has been published since this thread's last round of polls began.
void back_off();

// Other threads may run just before and just after an atomic access.
struct Atomic {
  Atomic(Access access, const void* address, int bytes) {
    yield();
    announce(access, address, bytes);
  }
  ~Atomic() { yield(); }
};

struct Copy {
  char* to;
  const char* from;
  int bytes;
};
void defer(const Copy& copy);
std::span<const Copy> take_deferred();

struct Entry {
  void (*function)();
  size_t parameter_bytes;
  void (*call)(void (*function)(), void** arguments);
};
const Entry* register_kernel(const Entry& entry);

}  // namespace jaxscan::emulator
#pragma GCC visibility pop
