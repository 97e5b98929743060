// These checks run without Python, so that sanitizers can watch them. Failures throw.
#pragma once

#include "stress/subject.h"

namespace jaxscan::emulator {

// Runs one random scan under every strategy, of up to about `elements` elements. Returns the number
// of levels in its tree.
int run_trial(const Subject& subject, u64 seed, i64 elements);

// Acts as `run_trial`, on one of the subject's instances. Returns its key.
std::string run_family_trial(const Subject& subject, u64 seed, i64 elements);

// Checks single tiles of arrays with more than 2^32 elements.
void check_far_tiles();

}  // namespace jaxscan::emulator
