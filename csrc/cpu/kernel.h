// Defines what passes between the driver, which is compiled once, and a kernel, which is compiled
// for one operator and one instruction set. It is all plain data.
//
// A vector holds a contiguous box of the view: columns of one step, consecutive steps of a narrow
// line, or several short lines. Tables say where its steps are, so one kernel serves all three.
#pragma once

#include "core/signature.h"

namespace jaxscan::cpu {

inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxRounds = 4;

// Each entry is the lane that a lane reads, or is negative if there is none.
struct alignas(64) LaneTable {
  i32 lanes[kMaxLanes];
};

// This says how a vector loads or stores one operand: as `count` consecutive elements, rearranged
// by `table` if the operand is broadcast within the vector.
struct Access {
  LaneTable table;
  int count;
  DType type;
  bool rearranged;
};

// This says where the steps are among the lanes. "Earlier" and "next" are in scan order.
struct LaneMap {
  LaneTable earlier[kMaxRounds];  // These point 1, 2, 4 and 8 steps earlier.
  LaneTable next;
  LaneTable last;
  LaneTable step;  // This holds each step's index within the vector, in memory order.
  LaneTable used;  // This is -1 in each lane that holds an element, and otherwise 0.
  int rounds;
  // This is kF32 if every step operand except the resets is in the order of the lanes, and needs no
  // conversion. It is kBF16 if the only conversion is that all floats are bfloat16. Otherwise it is
  // kAbsent.
  DType plain;
  const Access* access;  // Each slot has one.
};

// These parameters hold for a whole scan.
struct ScanParams {
  Options options;
  LaneMap full;
  LaneMap ragged;  // This is for a last vector that is only partly filled.
  i64 steps;       // A line is this many vectors long.
  i64 steps_per_vector;
  bool has_finals;
  bool* has_flagged_lanes;  // A kernel sets this when it sets any bit of Run::flagged_lanes.
  // Each of these has a distance in bytes for each slot. It leads
  const i64* run_strides;   // to the next vector of a run;
  const i64* next_strides;  // to the next step of the view, in scan order;
  const i64* lookahead;     // to a vector that will be needed soon.
};

// A run is the evenly spaced vectors that one call of a kernel takes. It goes either along one
// line, through a whole tile, or across lines, at one step of a tile. Arrays of states have one
// entry for each line of the run.
struct Run {
  char* const* origin;  // Each slot has one.
  int count;
  int ragged_begin;  // The vectors in this range take the ragged map.
  int ragged_end;
  i64 step;  // This is the first vector's step, in scan order.
  bool starts_tile;

  // Scanning finds each vector's state within its tile. Storing joins the prefix and writes.
  bool scans;
  bool stores;
  void* kept;          // This holds the states between the two. It is null if a call does both.
  void* totals;        // Scanning keeps the tile's total so far here.
  const void* prefix;  // Storing reads the total of the earlier tiles here, unless it is null.
  void* previous;      // Storing keeps the scan's value at the step before here.
  // Storing sets a bit here for each lane that needs a sequential scan (core/range_check.h).
  u16* flagged_lanes;
};

// This is a vector's position in a reduction, along either the reduced dimensions or the kept ones.
// The sum of the two offsets locates the vector.
struct Offset {
  i64 bytes;
  i64 index;  // This is the flat index of its first step, or of its first line.
  i64 edge;   // This is its index along the dimension that is split into vectors.

  JAXSCAN_INLINE Offset operator+(const Offset& other) const {
    return {bytes + other.bytes, index + other.index, edge + other.edge};
  }
  JAXSCAN_INLINE Offset operator*(i64 times) const {
    return {bytes * times, index * times, edge * times};
  }
};

struct OffsetTable {
  Offset base;
  const Offset* table;  // The entries count from `base`. The last entry has the highest edge.
  int count;
};

// These parameters hold for a whole reduction.
struct ReduceParams {
  Options options;
  char* const* data;  // Each slot has one.
  const DType* types;
  i64 lookahead;
  i64 ragged_edge;  // This is negative if no vector is ragged.
  int elements[2];  // These two count what is in a full vector, and in a ragged one.
  int lines[2];
  LaneTable lane;
  LaneTable step;
  LaneTable partners[kMaxRounds];  // These point 1, 2, 4 and 8 steps later.
  LaneTable leaders;               // This holds each line's first lane.
  int rounds;
};

using ScanRun = void (*)(const ScanParams&, const Run&);

struct KernelVariant {
  int state_bytes;
  void (*combine)(const Options&, const void* earlier, const void* later, void* result, int count);
  // These four are for scans. A generated reduction runs as a scan too.
  ScanRun along = nullptr;
  ScanRun across = nullptr;
  bool transposes = false;     // `along` takes long rows in squares.
  bool accumulates = false;    // It adds up floats, so a plain loop over many steps would drift.
  ScanRun in_order = nullptr;  // Only an operator that checks its range has it.
  // Only a built-in reduction has these two.
  void (*fold)(const ReduceParams&, const OffsetTable& lines, const OffsetTable& steps,
               void* totals) = nullptr;
  void (*finish)(const ReduceParams&, const OffsetTable& lines, const void* totals) = nullptr;
};

struct Kernel {
  const char* name;
  Signature signature;
  int lanes;
  KernelVariant plain;
  KernelVariant segmented{};  // Only a built-in scan has it.
  int weight = 1;             // The planner counts a vector as this many of a built-in's.
};

enum class InstructionSet { baseline, avx2, avx512 };

// kernels/builtin.cc defines this with the flags of the instruction set, so only a processor that
// has the set may call it. That file must use nothing from the standard library, whose inline
// functions would get those flags too, and might then be the copies that the linker keeps.
template <InstructionSet kSet, class Op>
Kernel builtin_kernel();

}  // namespace jaxscan::cpu
