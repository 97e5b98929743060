#include "stress/trial.h"

#include <algorithm>
#include <cstdio>
#include <random>

#include "cuda/host/launch.h"
#include "machine.h"
#include "stress/interval.h"

namespace jaxscan::emulator {
namespace {

using Bytes = std::vector<char>;

class Trial {
 public:
  Trial(const Subject& subject, u64 seed, i64 elements)
      : subject_(subject), signature_(subject.kernel.signature), random_(seed) {
    const bool magnitude = subject.data != Data::kIntervals && coin();
    options_ = {coin(), coin(), coin(), false, coin(), coin(), magnitude};

    // Small tiles and radices let short inputs reach every level. The last is what users get.
    schedule_ = pick<Schedule>({{.threads = 32, .run = 1, .radix_bits = 1},
                                {.threads = 32, .run = 1, .radix_bits = 2},
                                {.threads = 32, .run = 1},
                                {.threads = 32, .run = 3},
                                {.threads = 64, .run = 2, .radix_bits = 3},
                                {.threads = 96, .run = 5},
                                {.tile = 8 + int(up_to(100)), .threads = 32 * int(up_to(4))},
                                {}});
    schedule_.lanes = pick({Lanes::kAny, Lanes::kAny, Lanes::kSteps, Lanes::kLines});
    schedule_.vector = coin(6);
    draw_shape(elements / pick({1, 8, 8, 100}));
    draw_arrays();
  }

  int run() {
    const cuda::LaunchPlan plan = plan_for(Strategy::kChained);
    const auto two_pass = launch(Strategy::kTwoPass);
    for (int repeat = 0; repeat < 2; ++repeat) {
      expect(launch(Strategy::kChained) == two_pass, "chained differs from two_pass");
    }
    const auto serial = launch(Strategy::kSerial);
    if (subject_.data == Data::kRounded) {
      expect(launch(Strategy::kSerial) == serial, "serial differs from itself");
    } else {
      subject_.loop(view_, options_);
      expect(two_pass == storage_, "two_pass differs from the loop");
      expect(serial == storage_, "serial differs from the loop");
    }
    expect_whole_intervals();
    return plan.grid.levels;
  }

  // Returns the key of the instance that ran, or nothing if the planner asks for one that is not
  // linked.
  std::string run_family() {
    schedule_ = pick<Schedule>({{.tile = 128, .family = Family::kRows},
                                {.tile = 128, .family = Family::kRows},
                                {.tile = 384, .family = Family::kRowReductions},
                                {.tile = 6, .family = Family::kPanels},
                                {.tile = 256, .family = Family::kLongLines}});
    schedule_.threads = 64;
    schedule_.radix_bits = pick({0, 1, 2});
    const Strategy strategy = pick({Strategy::kSerial, Strategy::kChained});
    const cuda::LaunchPlan plan = plan_for(strategy);
    char family[32] = "";
    int warps = 0, steps = 0, columns = 0, grain = 0;
    std::sscanf(plan.instance.c_str(),
                "#define JAXSCAN_FAMILY %31s #define JAXSCAN_SHAPE %d, %*d, %d, %d, %d", family,
                &warps, &steps, &columns, &grain);
    const auto linked = subject_.instances.find(instance_key(family, warps, steps, columns, grain));
    if (linked == subject_.instances.end()) return "";

    cuda::Image image = linked->second;
    image.instance = plan.instance;
    subject_.kernel.library->add(image);
    subject_.kernel.library->load(cuda::ContextScope(machine.stream()));
    const auto first = launch(strategy), second = launch(strategy);
    subject_.loop(view_, options_);
    expect(first == storage_ && second == storage_,
           (linked->first + " differs from the loop").c_str());
    expect_whole_intervals();
    return linked->first;
  }

 private:
  cuda::LaunchPlan plan_for(Strategy strategy) const {
    return cuda::make_plan(subject_.kernel, view_, options_, with(strategy));
  }

  void expect_whole_intervals() const {
    if (subject_.data != Data::kIntervals) return;
    const Array& out = view_.arrays[Interval::Out::kSlot];  // A reduction has its final there.
    const auto* first = static_cast<const u64*>(out.data);
    expect(!std::count(first, first + size_in_bytes(out) / 8, kBroken),
           "the loop broke an interval");
  }

  bool coin(int sides = 2) { return random_() % sides == 0; }
  i64 up_to(i64 most) { return 1 + i64(random_() % most); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  Schedule with(Strategy strategy) const {
    Schedule schedule = schedule_;
    schedule.strategy = strategy;
    return schedule;
  }

  void draw_shape(i64 budget) {
    const i64 inner = pick<i64>({1, 1, 1, 2, 3, 8, up_to(40), 32 * up_to(4), up_to(300)});
    const i64 length = coin(3) ? up_to(40) : up_to(ceil_div(budget, inner));
    const i64 lines = ceil_div(budget, inner * length), split = pick<i64>({1, 1, 2, 3});
    const bool splits_inner = inner % split == 0;
    shape_ = {split, ceil_div(lines, split), length, splits_inner ? split : 1,
              splits_inner ? inner / split : inner};
    axes_ = {-3};
    if (!signature_.reduces) return;
    if (coin())
      shape_ = {up_to(ceil_div<i64>(budget, 500)), up_to(9), 4 * up_to(6), up_to(4),
                pick<i64>({1, 3, 4, 8})};
    for (i64 axis : {-5, -4, -2, -1}) {
      if (coin(axis == -5 ? 2 : 4)) axes_.push_back(axis);
    }
  }

  void draw_arrays() {
    const bool halves = coin(3), broadcasts = coin(3), aligned = !coin(5);
    std::vector<Array> arrays(signature_.size);
    storage_.resize(signature_.size);
    for (int slot = 0; slot < signature_.size; ++slot) {
      const Slot& declared = signature_.slots[slot];
      const bool optional = (slot == Resets::kSlot || is_per_line(declared.role)) &&
                            !(signature_.reduces && is_output(declared.role));
      if (optional && coin()) continue;
      Array& array = arrays[slot] = {declared.type, shape_};
      if (halves && accepts(declared, DType::kBF16) && !coin(8)) array.type = DType::kBF16;
      for (i64 axis : axes_) {
        if (is_per_line(declared.role)) array.shape.end()[axis] = 1;
      }
      const bool may_broadcast = slot == Resets::kSlot || subject_.data != Data::kIntervals;
      for (i64& extent : array.shape) {
        if (broadcasts && may_broadcast && !is_output(declared.role) && coin(3)) extent = 1;
      }
      // The buffer ends where its allocation does, so AddressSanitizer sees an overrun.
      const int skew = aligned ? 0 : size_of(array.type);
      storage_[slot].resize(skew + size_in_bytes(array));
      array.data = storage_[slot].data() + skew;
      if (!is_output(declared.role)) fill(array);
    }
    view_ = make_view(signature_, std::move(arrays), axes_);
    if (subject_.data == Data::kIntervals) number_intervals();
  }

  void fill(const Array& array) {
    const auto each = [&]<class T>(auto draw, T*) {
      std::generate_n(static_cast<T*>(array.data), size_in_bytes(array) / sizeof(T), draw);
    };
    const auto real = [&] { return double(random_() % 2001) / 1000 - 1; };
    const i64 segment = up_to(shape_[2]) + 1;
    switch (array.type) {
      case DType::kBool:
        return each([&] { return coin(int(segment)); }, (u8*)nullptr);
      case DType::kBF16:
        return each([&] { return u16(BFloat16::narrow(float(real()))); }, (u16*)nullptr);
      case DType::kF32:
        return each(real, (float*)nullptr);
      case DType::kC128:
        return each(real, (double*)nullptr);
      default:  // Odd factors never multiply to 0.
        return each([&] { return u32(random_()) | 1; }, (u32*)nullptr);
    }
  }

  void number_intervals() {
    u32 next = 1;
    for (i64 line = 0; line < view_.elements() / view_.length(); ++line) {
      PlainCursor io{view_, options_, line, 0};
      io.store(Interval::Initial{}, interval(next, next));
      for (++next; io.step < view_.length(); ++io.step, ++next) {
        io.store(Interval::X{}, interval(next, next));
      }
      ++next;  // No line adjoins another.
    }
  }

  std::vector<Bytes> launch(Strategy strategy) {
    Bytes scratch(plan_for(strategy).scratch_bytes);
    machine.seed = random_();
    machine.memory.detach_all();
    machine.memory.attach(Use::kScratch, scratch);
    for (int slot = 0; slot < signature_.size; ++slot) {
      const Array& array = view_.arrays[slot];
      machine.memory.attach(is_output(signature_.slots[slot].role) ? Use::kResult : Use::kOperand,
                            {static_cast<char*>(array.data), size_t(size_in_bytes(array))});
    }
    cuda::scan(subject_.kernel, view_, options_, with(strategy), scratch, machine.stream());
    return storage_;
  }

  static void expect(bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
  }

  const Subject& subject_;
  const Signature& signature_;
  std::mt19937_64 random_;
  Options options_;
  Schedule schedule_;
  std::vector<i64> shape_;
  std::vector<i64> axes_;
  std::vector<Bytes> storage_;
  View view_;
};

}  // namespace

int run_trial(const Subject& subject, u64 seed, i64 elements) {
  return Trial(subject, seed, elements).run();
}

std::string run_family_trial(const Subject& subject, u64 seed, i64 elements) {
  for (std::mt19937_64 seeds(seed);;) {
    const std::string key = Trial(subject, seeds(), elements).run_family();
    if (!key.empty()) return key;
  }
}

}  // namespace jaxscan::emulator
