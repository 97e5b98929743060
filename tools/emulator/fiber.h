// Fibers are cooperative threads that the sanitizers can follow.
#pragma once

#include <ucontext.h>

#include <span>

namespace jaxscan::emulator {

class Fiber {
 public:
#if defined(JAXSCAN_ADDRESS_SANITIZER) || defined(JAXSCAN_THREAD_SANITIZER)
  static constexpr size_t kStackBytes = 128 << 10;
#else
  static constexpr size_t kStackBytes = 32 << 10;
#endif

  // `body` must not return.
  Fiber(std::span<char> stack, void (*body)());
  Fiber(const Fiber&) = delete;
  ~Fiber();

  // Runs it until it suspends. To ThreadSanitizer, neither switch orders anything.
  void resume();
  static void suspend();

 private:
#if defined(__x86_64__)
  // This is the stack pointer. swapcontext would make a system call each time.
  using Context = void*;
#else
  using Context = ucontext_t;
#endif
  static void start();
  static Context host_;

  std::span<char> stack_;
  void (*body_)();
  Context context_;
  void* sanitizer_fiber_ = nullptr;
};

// To ThreadSanitizer, what came before a `release` is ordered before a later `acquire` of its key.
void release(void* key);
void acquire(void* key);

}  // namespace jaxscan::emulator
