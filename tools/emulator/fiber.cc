#include "fiber.h"

#include <cstdint>

#if defined(JAXSCAN_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
#elif defined(JAXSCAN_THREAD_SANITIZER)
#include <sanitizer/tsan_interface.h>
#endif

#if defined(__x86_64__)
// Saves the registers that a call must keep, changes stack, and restores the other side's. It
// leaves by a jump because a `ret` there would always be mispredicted.
extern "C" void jaxscan_switch(void** from, void** to) asm("jaxscan_switch");
asm(R"(
  .text
jaxscan_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");

static void prepare(void*& context, std::span<char> stack, void (*start)()) {
  auto* top = reinterpret_cast<std::uintptr_t*>(stack.data() + stack.size());
  top[-1] = 0;  // A return address would be here. It also aligns the stack as a call does.
  top[-2] = reinterpret_cast<std::uintptr_t>(start);
  context = top - 8;
}
#else
static void jaxscan_switch(ucontext_t* from, ucontext_t* to) { swapcontext(from, to); }

static void prepare(ucontext_t& context, std::span<char> stack, void (*start)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack.data();
  context.uc_stack.ss_size = stack.size();
  makecontext(&context, start, 0);
}
#endif

namespace jaxscan::emulator {
namespace {

Fiber* running;

struct {
  void* fiber;
  const void* stack;
  size_t stack_bytes;
} host [[maybe_unused]];

// Tells the sanitizers of a switch to another stack, and then of the switch back.
struct Leaving {
  void* fake_stack = nullptr;

  Leaving([[maybe_unused]] void* fiber, [[maybe_unused]] const void* stack,
          [[maybe_unused]] size_t bytes) {
#if defined(JAXSCAN_ADDRESS_SANITIZER)
    __sanitizer_start_switch_fiber(&fake_stack, stack, bytes);
#elif defined(JAXSCAN_THREAD_SANITIZER)
    __tsan_switch_to_fiber(fiber, __tsan_switch_to_fiber_no_sync);
#endif
  }
  ~Leaving() { arrive(fake_stack); }

  static void arrive([[maybe_unused]] void* fake_stack) {
#if defined(JAXSCAN_ADDRESS_SANITIZER)
    __sanitizer_finish_switch_fiber(fake_stack, running ? &host.stack : nullptr,
                                    running ? &host.stack_bytes : nullptr);
#endif
  }
};

}  // namespace

Fiber::Context Fiber::host_;

Fiber::Fiber(std::span<char> stack, void (*body)()) : stack_(stack), body_(body) {
  prepare(context_, stack, start);
#if defined(JAXSCAN_THREAD_SANITIZER)
  host.fiber = __tsan_get_current_fiber();
  sanitizer_fiber_ = __tsan_create_fiber(0);
#endif
}

Fiber::~Fiber() {
#if defined(JAXSCAN_ADDRESS_SANITIZER)
  __asan_unpoison_memory_region(stack_.data(), stack_.size());
#elif defined(JAXSCAN_THREAD_SANITIZER)
  __tsan_destroy_fiber(sanitizer_fiber_);
#endif
}

void Fiber::start() {
  Leaving::arrive(nullptr);
  running->body_();
}

void Fiber::resume() {
  running = this;
  const Leaving leaving(sanitizer_fiber_, stack_.data(), stack_.size());
  jaxscan_switch(&host_, &context_);
  running = nullptr;
}

void Fiber::suspend() {
  const Leaving leaving(host.fiber, host.stack, host.stack_bytes);
  jaxscan_switch(&running->context_, &host_);
}

void release([[maybe_unused]] void* key) {
#if defined(JAXSCAN_THREAD_SANITIZER)
  __tsan_release(key);
#endif
}

void acquire([[maybe_unused]] void* key) {
#if defined(JAXSCAN_THREAD_SANITIZER)
  __tsan_acquire(key);
#endif
}

}  // namespace jaxscan::emulator
