// Describes an operator's operands as plain data, for the code that is not a template over it.
#pragma once

#include "core/operator.h"

namespace jaxscan {

struct Slot {
  Role role;
  DType type;
  bool reads_next;
  int bytes;  // This is the size of an element of `type`.
};

struct Signature {
  const char* operand_names;  // Spaces separate the names.
  const Slot* slots;
  int size;
  bool reduces;

  constexpr bool is_generated() const { return slots[1].type == DType::kBytes; }
};

template <class Operands>
struct SlotsOf;
template <class... Operands>
struct SlotsOf<List<Operands...>> {
  static constexpr Slot kSlots[] = {
      {Operands::kRole, Operands::kType, Operands::kReadsNext, sizeof(typename Operands::Type)}...};
};

template <class Op>
inline constexpr Signature kSignature = {Op::kOperandNames, SlotsOf<typename Op::Operands>::kSlots,
                                         Op::Operands::kSize, kReduces<Op>};

}  // namespace jaxscan
