// Runs a grid with a fiber for each thread, in a seeded order that is as unkind as CUDA allows.
#include "machine.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <memory>
#include <numeric>

#include "fiber.h"

#if defined(JAXSCAN_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
#endif

namespace jaxscan::emulator {

Machine machine;
Place place;

namespace {

constexpr size_t kGuardBytes = 256;  // There is a guard on each side of shared memory.
constexpr long long kNotPolling = -1;

// This is Knuth's 64-bit linear congruential generator. It must be cheap, as every switch draws
// from it.
struct Random {
  std::uint64_t state;

  unsigned below(unsigned bound) {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return unsigned((state >> 32) * bound >> 32);
  }
};

enum class State { kRunnable, kAtBarrier, kAtMeeting, kAsleep, kDone };

constexpr int kWarp = 32;

// This is what a thread has brought to a meeting of its warp's lanes, and what it takes away.
struct Attendance {
  Meeting kind;
  unsigned mask;
  unsigned value;
  int source;
  unsigned result;
};

void run_threads();

struct Thread {
  // Stacks start at different cache sets.
  explicit Thread(int index)
      : index(index),
        stack(new char[Fiber::kStackBytes]),
        fiber({stack.get(), Fiber::kStackBytes - index % 61 * 64}, run_threads) {}

  int index;
  std::unique_ptr<char[]> stack;
  Fiber fiber;
  State state = State::kDone;
  long long polling_since = kNotPolling;  // This many words had been published when it began.
  std::vector<Copy> copies;
  size_t copies_taken = 0;
  Attendance attendance{};
};

struct Warp {
  unsigned waiting = 0;  // This has a bit for each lane that is at a meeting.
  int meetings = 0;
  char keys[2] = {};  // They are as those of a block's barriers.
};

// This hosts one resident block at a time. Its fibers outlast the launch, as they are slow to
// make.
struct Block {
  std::deque<Thread> threads;
  Warp warps[1024 / kWarp];
  std::vector<Thread*> runnable;
  std::vector<Thread*> asleep;
  std::vector<char> guarded_shared;
  Touches touches;
  unsigned index = 0;
  int at_barrier = 0;
  int done = 0;
  int barriers = 0;
  int flagged_barriers[2] = {-1, -1};  // The latest even and odd ones with a true `barrier_or`.
  long long stalled_until = 0;
  // These keys are for ThreadSanitizer. Barriers alternate, as a thread may reach one before all
  // have left the last.
  char barrier_keys[2] = {};
  char handover_keys[2] = {};
  int tenants = 0;

  char* shared() { return guarded_shared.data() + kGuardBytes; }
};

struct Launch {
  const Entry& entry;
  void** arguments;
  int threads;
  size_t shared_bytes;
  long long published = 0;
  const char* fault = nullptr;
  Block* block = nullptr;
  Thread* thread = nullptr;
};

Launch* launch;
char start_key, end_key;
auto& pool = *new std::deque<Block>;  // Calls may outlast exit().

void suspend(State state) {
  launch->thread->state = state;
  Fiber::suspend();
}

void fail_if(const char* fault) {
  if (!fault) return;
  launch->fault = fault;
  suspend(State::kDone);
}

void run_threads() {
  for (;; suspend(State::kDone)) {
    Block& block = *launch->block;
    acquire(&start_key);
    acquire(&block.handover_keys[(block.tenants + 1) % 2]);
    launch->entry.call(launch->entry.function, launch->arguments);
    if (!take_deferred().empty()) fail_if("a thread ends with copies in flight");
    release(&block.handover_keys[block.tenants % 2]);
    release(&end_key);
  }
}

// This avoids memset, which ThreadSanitizer would take for a write by the host.
void poison(std::span<char> bytes) {
  auto* words = reinterpret_cast<volatile std::uint64_t*>(bytes.data());
  for (size_t i = 0; i < bytes.size() / 8; ++i) words[i] = ~0ull;
}

void fence_shared([[maybe_unused]] Block& block, [[maybe_unused]] bool fenced) {
#if defined(JAXSCAN_ADDRESS_SANITIZER)
  const auto mark = fenced ? __asan_poison_memory_region : __asan_unpoison_memory_region;
  mark(block.guarded_shared.data(), kGuardBytes);
  mark(block.shared() + launch->shared_bytes, kGuardBytes);
#endif
}

void wake_all(Block& block) {
  block.at_barrier = 0;
  for (int i = 0; i < launch->threads; ++i) block.runnable.push_back(&block.threads[i]);
}

void start(Block& block, unsigned index) {
  block.index = index;
  block.done = 0;
  ++block.tenants;
  poison(block.guarded_shared);
  fence_shared(block, true);
  wake_all(block);
}

void finish(Block& block) {
  fence_shared(block, false);
  block.touches.flush(machine.traffic);
  for (const char* guard : {block.guarded_shared.data(), block.shared() + launch->shared_bytes}) {
    if (std::count(guard, guard + kGuardBytes, char(kPoison)) != kGuardBytes) {
      launch->fault = "write outside shared memory";
    }
  }
}

// Notes that a thread is at a meeting, and holds the meeting if it was the last to come.
void attend(Block& block, const Thread& last) {
  Warp& warp = block.warps[last.index / kWarp];
  const unsigned mask = last.attendance.mask;
  warp.waiting |= 1u << last.index % kWarp;
  if ((warp.waiting & mask) != mask) return;
  warp.waiting &= ~mask;
  warp.meetings += last.attendance.kind == Meeting::kSync;

  Thread* lanes[kWarp];
  unsigned votes = 0;
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    lanes[lane] = &block.threads[last.index / kWarp * kWarp + lane];
    votes |= (lanes[lane]->attendance.value & 1) << lane;
  }
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    Thread* thread = lanes[std::countr_zero(rest)];
    Attendance& own = thread->attendance;
    if (own.mask != mask || own.kind != last.attendance.kind) {
      launch->fault = "lanes of a warp meet with different masks or instructions";
    }
    own.result = own.kind == Meeting::kShuffle && !launch->fault
                     ? lanes[own.source]->attendance.value
                     : votes;
    block.runnable.push_back(thread);
  }
}

// Gives some of a block's threads a turn each. Returns whether any could run.
bool step(Block& block, Random& random) {
  std::erase_if(block.asleep, [&](Thread* thread) {
    if (thread->polling_since == launch->published) return false;
    thread->polling_since = kNotPolling;
    block.runnable.push_back(thread);
    return true;
  });
  auto& runnable = block.runnable;
  if (runnable.empty()) return false;
  launch->block = &block;
  const unsigned size = unsigned(runnable.size());
  for (unsigned turns = random.below(4) ? size : 1 + random.below(size); turns > 0; --turns) {
    Thread*& chosen = runnable[random.below(unsigned(runnable.size()))];
    Thread& thread = *(launch->thread = chosen);
    place = {thread.index, block.index, block.shared()};
    thread.fiber.resume();
    if (launch->fault) return true;
    if (thread.state == State::kRunnable) continue;
    chosen = runnable.back();
    runnable.pop_back();
    if (thread.state == State::kAsleep) block.asleep.push_back(&thread);
    if (thread.state == State::kAtMeeting) attend(block, thread);
    if (launch->fault) return true;
    block.at_barrier += thread.state == State::kAtBarrier;
    block.done += thread.state == State::kDone;
  }
  if (block.at_barrier == launch->threads) {
    block.touches.flush(machine.traffic);
    ++block.barriers;
    wake_all(block);
  } else if (block.at_barrier > 0 && block.at_barrier + block.done == launch->threads) {
    launch->fault = "some threads of a block skip a barrier";
  } else if (runnable.empty() && block.asleep.empty() && block.done < launch->threads) {
    launch->fault = "a mask names a lane that never comes";
  }
  return true;
}

// CUDA promises no order, so blocks start backwards, forwards or scattered.
auto block_order(unsigned blocks, Random& random) {
  const unsigned style = random.below(3);
  std::uint64_t stride = style == 0 ? blocks - 1 : style == 1 ? 1 : random.below(blocks);
  while (std::gcd<std::uint64_t>(stride, blocks) != 1) ++stride;
  return [=](unsigned nth) { return unsigned((nth + (style != 1)) * stride % blocks); };
}

void run_blocks(std::vector<Block*> resident, unsigned blocks, Random& random) {
  const auto nth_block = block_order(blocks, random);
  unsigned started = 0;
  for (Block* block : resident) start(*block, nth_block(started++));
  const unsigned longest_stall = 4u << random.below(12);
  for (long long now = 0, idle = 0; !resident.empty() && !launch->fault; ++now) {
    Block*& block = resident[random.below(unsigned(resident.size()))];
    // A stall ends early if nothing else is happening.
    const bool stuck = ++idle > 4 * std::ssize(resident);
    if (block->stalled_until > now && !stuck) continue;
    if (step(*block, random)) {
      idle = 0;
      if (random.below(64) == 0) block->stalled_until = now + random.below(longest_stall);
    } else if (stuck && std::all_of(resident.begin(), resident.end(), [](const Block* other) {
                 return other->runnable.empty() &&
                        std::all_of(other->asleep.begin(), other->asleep.end(), [](Thread* thread) {
                          return thread->polling_since == launch->published;
                        });
               })) {
      launch->fault = "deadlock: every resident block waits for a word that none will publish";
    }
    if (block->done < launch->threads) continue;
    finish(*block);
    if (started < blocks) {
      start(*block, nth_block(started++));
    } else {
      block = resident.back();
      resident.pop_back();
    }
  }
}

}  // namespace

bool run_grid(const Entry& entry, void** arguments, unsigned blocks, int threads,
              size_t shared_bytes) {
  Launch current{entry, arguments, threads, shared_bytes};
  launch = &current;
  std::vector<Block*> resident;
  for (size_t i = 0; i < std::min<size_t>(machine.resident_blocks, blocks); ++i) {
    Block& block = i < pool.size() ? pool[i] : pool.emplace_back();
    while (std::ssize(block.threads) < threads)
      block.threads.emplace_back(int(block.threads.size()));
    block.guarded_shared.resize((shared_bytes + 7) / 8 * 8 + 2 * kGuardBytes);
    block.stalled_until = 0;
    resident.push_back(&block);
  }
  Random random{machine.seed};
  release(&start_key);
  run_blocks(resident, blocks, random);
  acquire(&end_key);
  machine.seed = random.state;
  if (!current.fault) return true;

  machine.fault = std::string(current.fault) + " (block " + std::to_string(place.block) +
                  ", thread " + std::to_string(place.thread) + ")";
  pool.clear();  // Its fibers have stopped part of the way through a kernel.
  return false;
}

void announce(Access access, const void* address, int bytes) {
  Thread& thread = *launch->thread;
  launch->published += access == Access::kPublish;
  if (access == Access::kPoll && thread.polling_since == kNotPolling) {
    thread.polling_since = launch->published;
  }
  Touches* touches = machine.counts_traffic ? &launch->block->touches : nullptr;
  fail_if(machine.memory.check(access, address, bytes, thread.index, touches));
}

void barrier() {
  char* key = &launch->block->barrier_keys[launch->block->barriers % 2];
  launch->thread->polling_since = kNotPolling;
  release(key);
  suspend(State::kAtBarrier);
  acquire(key);
}

bool barrier_or(bool flag) {
  const int index = launch->block->barriers;
  int& flagged = launch->block->flagged_barriers[index % 2];
  if (flag) flagged = index;
  barrier();
  return flagged == index;
}

unsigned meet(Meeting kind, unsigned mask, unsigned value, int source) {
  Thread& thread = *launch->thread;
  if (!(mask >> thread.index % kWarp & 1)) fail_if("a lane is not in its own mask");
  if (kind == Meeting::kShuffle && !(mask >> source & 1)) {
    fail_if("a shuffle reads a lane outside its mask");
  }
  thread.attendance = {kind, mask, value, source, 0};
  Warp& warp = launch->block->warps[thread.index / kWarp];
  char* key = &warp.keys[warp.meetings % 2];
  if (kind == Meeting::kSync) release(key);
  suspend(State::kAtMeeting);
  if (kind == Meeting::kSync) acquire(key);
  return thread.attendance.result;
}

void yield() { suspend(State::kRunnable); }
void back_off() { suspend(State::kAsleep); }

void defer(const Copy& copy) {
  const auto offset = copy.to - launch->block->shared();
  if (offset < 0 || size_t(offset + copy.bytes) > launch->shared_bytes) {
    fail_if("copy outside shared memory");
  }
  if (offset & (copy.bytes - 1)) fail_if("misaligned copy to shared memory");
  Thread& thread = *launch->thread;
  if (thread.copies_taken == thread.copies.size()) thread.copies.resize(thread.copies_taken = 0);
  thread.copies.push_back(copy);
}

std::span<const Copy> take_deferred() {
  Thread& thread = *launch->thread;
  const auto waiting = std::span(thread.copies).subspan(thread.copies_taken);
  thread.copies_taken = thread.copies.size();
  return waiting;
}

}  // namespace jaxscan::emulator
