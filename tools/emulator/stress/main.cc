// Usage:
//
//   stress far
//   stress interval|builtins|families FIRST_SEED TRIALS ELEMENTS RESIDENT_BLOCKS
//
// The second form prints the depths of the trees that it met, or for families the instances.
#include <cstdio>
#include <set>

#include "machine.h"
#include "stress/trial.h"

int main(int count, char** arguments) {
  using namespace jaxscan::emulator;
  const std::string mode = count > 1 ? arguments[1] : "";
  std::string trial = mode;
  try {
    if (mode == "far") {
      check_far_tiles();
      return 0;
    }
    if (count != 6) throw std::invalid_argument("see the usage in main.cc");
    const int first = std::stoi(arguments[2]), trials = std::stoi(arguments[3]);
    machine.resident_blocks = std::stoi(arguments[5]);
    const auto subjects = mode == "interval"   ? std::vector{interval_subject()}
                          : mode == "families" ? family_subjects()
                                               : builtin_subjects();
    const int elements = std::stoi(arguments[4]);
    std::set<std::string> met;
    for (int seed = first; seed < first + trials; ++seed) {
      const Subject& subject = subjects[seed % subjects.size()];
      const std::string name = subject.kernel.name;
      trial = name + ", seed " + std::to_string(seed);
      met.insert(mode == "families" ? name + " " + run_family_trial(subject, seed, elements)
                                    : std::to_string(run_trial(subject, seed, elements)));
    }
    for (const std::string& line : met) std::puts(line.c_str());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", trial.c_str(), error.what());
    return 1;
  }
}
