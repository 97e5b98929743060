// Defines the contract between operators and kernels.
//
// An operator says how to load a state, combine two, and store one. It is written once, with no
// branch on data, for scalars and packs alike. It declares:
//
//   Operands, kOperandNames   what it reads and writes; operand 0 is always Resets
//   Initial                   the operand whose presence means that a scan starts from a state
//   Widest                    its widest scalar type, which sets the number of CPU lanes
//   kStoresBefore             `store` always gets the state before the step, whatever the options
//   kAccumulates (optional)   it adds up floats, cheaply, so kernels should do that in blocks
//   kCommutes (optional)      it reduces, its steps may come in any order, and `identity` is one
//   kCostly (optional)        a combine takes tens of instructions, so the CPU should make fewer
//   kSlowEnds (optional)      so does a load or a store, so the CPU should give each its own loop
//   kMixesWidths (optional)   its state has leaves that are narrower than Widest
//   kChecksRange (optional)   it multiplies gains together: see core/range_check.h
//   load(io), load_initial(io), identity(io)    make a state
//   combine(earlier, later)                     need not commute
//   store(io, state), store_final(io, state)
//
// `store` makes all its loads before its first store: an output may take an input's place.
// Scans never combine `identity`: they only store it, where an exclusive scan has no state.
//
// A line is one independent sequence, and a step is one position in it. `io` is a cursor at one
// step of one line (on the CPU, at one in each lane). It offers:
//
//   has(operand), load(operand), store(operand, value)   an absent operand reads 0, writes nothing
//   load_next(operand)        its value at the next step; anything at the last
//   is_last(), reset()        masks
//   reaches_last()            false only if is_last() is false in every lane
//   position(Index{})         the step's index along the axis in memory; flat, if there are several
//   splat(state)              a state of scalars as a state of leaves
#pragma once

#include "core/options.h"
#include "core/values.h"

namespace jaxscan {

// This says how elements are stored. Signed and unsigned integers are the same bits. kBytes is for
// Words.
enum class DType : u8 { kAbsent, kBool, kI32, kI64, kF16, kBF16, kF32, kF64, kC64, kC128, kBytes };

// An element of a generated operator's operand is unsigned words, which the operator decodes
// itself. It is loaded and stored as a Tuple of their values.
template <class Word_, int kCount_>
struct Words {
  using Word = Word_;
  using Value = UnsignedOfSize<sizeof(Word)>;
  static constexpr int kCount = kCount_;
  Word words[kCount];
};

template <class T>
inline constexpr bool kIsWords = false;
template <class Word, int kCount>
inline constexpr bool kIsWords<Words<Word, kCount>> = true;

JAXSCAN_INLINE constexpr int size_of(DType type) {
  constexpr int kSizes[] = {0, 1, 4, 8, 2, 2, 4, 8, 8, 16, 1};
  return kSizes[int(type)];
}

template <class T>
JAXSCAN_INLINE constexpr DType dtype_of() {
  if (kIsWords<T>) return DType::kBytes;
  if (kSame<T, bool>) return DType::kBool;
  if (kIsComplex<T>) return sizeof(T) == 8 ? DType::kC64 : DType::kC128;
  if (kIsFloat<T>) return sizeof(T) == 4 ? DType::kF32 : DType::kF64;
  return sizeof(T) == 4 ? DType::kI32 : DType::kI64;
}

// A line operand has one element for each line: its extent along the axis is 1.
enum class Role : u8 { kInput, kLineInput, kOutput, kLineOutput };

JAXSCAN_INLINE constexpr bool is_output(Role role) {
  return role == Role::kOutput || role == Role::kLineOutput;
}

JAXSCAN_INLINE constexpr bool is_per_line(Role role) {
  return role == Role::kLineInput || role == Role::kLineOutput;
}

// Returns whether kernels convert between `stored` and an operand's own `type` as they load or
// store it.
JAXSCAN_INLINE constexpr bool converts(Role role, DType type, DType stored) {
  if (is_per_line(role)) return false;
  if (type == DType::kF32) return stored == DType::kF16 || stored == DType::kBF16;
  if (role == Role::kOutput) return type == DType::kI64 && stored == DType::kI32;
  return (type == DType::kI32 || type == DType::kI64) && stored == DType::kBool;
}

template <int kSlot_, class T, Role kRole_, bool kReadsNext_ = false>
struct Operand {
  using Type = T;
  static constexpr int kSlot = kSlot_;
  static constexpr Role kRole = kRole_;
  static constexpr DType kType = dtype_of<T>();
  static constexpr bool kReadsNext = kReadsNext_;  // Only such an input may go to `load_next`.
};

template <int kSlot, class T, bool kReadsNext = false>
using Input = Operand<kSlot, T, Role::kInput, kReadsNext>;
template <int kSlot, class T>
using LineInput = Operand<kSlot, T, Role::kLineInput>;
template <int kSlot, class T>
using Output = Operand<kSlot, T, Role::kOutput>;
template <int kSlot, class T>
using LineOutput = Operand<kSlot, T, Role::kLineOutput>;

using Resets = Input<0, bool>;

template <class... Operands>
JAXSCAN_INLINE void for_each(List<Operands...>, auto visit) {
  (visit(Operands{}), ...);
}

template <class Op>
JAXSCAN_INLINE void for_each_operand(auto visit) {
  for_each(typename Op::Operands{}, visit);
}

template <class Op>
inline constexpr bool kCommutes = requires { requires Op::kCommutes; };
template <class Op>
inline constexpr bool kIsCostly = requires { requires Op::kCostly; };
template <class Op>
inline constexpr bool kHasSlowEnds = requires { requires Op::kSlowEnds; };
template <class Op>
inline constexpr bool kMixesWidths = requires { requires Op::kMixesWidths; };
template <class Op>
inline constexpr bool kChecksRange = requires { requires Op::kChecksRange; };

// Every operand of a generated operator is Words and is present, except that Resets is absent.
template <class... Operands>
JAXSCAN_INLINE constexpr bool takes_words(List<Operands...>) {
  return (kIsWords<typename Operands::Type> || ...);
}
template <class Op>
inline constexpr bool kIsGenerated = takes_words(typename Op::Operands{});

// The source of a generated operator may define this.
#if !defined(JAXSCAN_ACCUMULATES)
#define JAXSCAN_ACCUMULATES false
#endif
template <class Op>
inline constexpr bool kAccumulates = JAXSCAN_ACCUMULATES || requires { requires Op::kAccumulates; };

// A reduction has one result for each line, and none for each step. A built-in one may run along
// several dimensions. An operator that checks its range needs every step's state, so it is a scan.
template <class... Operands>
JAXSCAN_INLINE constexpr bool stores_steps(List<Operands...>) {
  return ((Operands::kRole == Role::kOutput) || ...);
}
template <class Op>
inline constexpr bool kReduces = !stores_steps(typename Op::Operands{}) && !kChecksRange<Op>;

}  // namespace jaxscan
