// Describes a call's arrays to a family's kernel, and converts their elements.
//
// The source of an instance defines the call's options and each array's format as macros, so that
// the compiler removes every test of them. Without the macros the same values come from the
// kernel's parameters. The emulator relies on that, to serve many calls with one build.
#pragma once

#include "cuda/parameters.h"
#include "cuda/state.h"
#include "cuda/thread/accesses.h"

namespace jaxscan::cuda {

// This is all that the planner fixes of an instance, apart from options and formats.
template <int kWarps_, int kBlocks_, int kSteps_, int kColumns_, int kGrain_>
struct Shape {
  static constexpr int kWarps = kWarps_;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kBlocks = kBlocks_;    // This many must fit on a multiprocessor.
  static constexpr int kSteps = kSteps_;      // A thread's run has this many steps
  static constexpr int kColumns = kColumns_;  // of this many columns.
  static constexpr int kGrain = kGrain_;      // This divides both kSteps and a line's length.
};

// The fields are those of `Buffer`. Only panels fix the stride, which makes the distance between
// two steps part of the instruction that loads them.
struct Format {
  int type;
  int word_bytes;
  int step_stride;
};

#if defined(JAXSCAN_FORMATS)
JAXSCAN_INLINE constexpr Format fixed_format(int slot) {
  const Format formats[] = {JAXSCAN_FORMATS};
  return formats[slot];
}
#endif

// A thread holds an element as this type. A 16-bit float is in the low half of a float, as it was
// loaded, so that nothing waits for a load until its step is taken.
template <class Slot>
using Held = If<kSame<typename Slot::Type, bool>, u8, typename Slot::Type>;

// These are some neighbouring elements as memory holds them. Two 16-bit floats share a word where
// they can, because the compiler would otherwise take each word apart and put it together again.
template <class Bits, int kCount>
struct Stored {
  static constexpr bool kIsPaired = kSame<Bits, u16> && kCount % 2 == 0;
  If<kIsPaired, u32, Bits> at[kIsPaired ? kCount / 2 : kCount];
};

struct Arrays {
  const Grid& grid;
  const Buffer* buffers;

#if defined(JAXSCAN_FORMATS)
  JAXSCAN_DEVICE Options options() const { return {JAXSCAN_OPTION_VALUES}; }

  template <class Slot>
  JAXSCAN_DEVICE Format format(Slot) const {
    constexpr Format kFormat = fixed_format(Slot::kSlot);
    return kFormat;
  }

  template <class Slot>
  JAXSCAN_DEVICE void with_word_of(Slot, auto body) const {
    constexpr int kBytes = fixed_format(Slot::kSlot).word_bytes;
    if constexpr (kBytes > 0) body(Constant<kBytes>{});
  }
#else
  JAXSCAN_DEVICE Options options() const { return grid.options; }

  JAXSCAN_DEVICE Format format(auto slot) const {
    return {int((*this)[slot].type), (*this)[slot].word_bytes, int((*this)[slot].step_stride)};
  }

  JAXSCAN_DEVICE void with_word_of(auto slot, auto body) const {
    with_word_size(format(slot).word_bytes, body);
  }
#endif

  template <class Slot>
  JAXSCAN_DEVICE const Buffer& operator[](Slot) const {
    return buffers[Slot::kSlot];
  }

  JAXSCAN_DEVICE bool reverse() const { return options().reverse; }
  JAXSCAN_DEVICE DType stored(auto slot) const { return DType(format(slot).type); }
  JAXSCAN_DEVICE bool has(auto slot) const { return stored(slot) != DType::kAbsent; }
  // Returns whether an array is present, and has a different element at each step.
  JAXSCAN_DEVICE bool varies(auto slot) const { return format(slot).word_bytes > 0; }

  // Returns the address of a column's first element in memory.
  JAXSCAN_DEVICE char* address(auto slot, i64 line, i64 column) const {
    const Buffer& buffer = (*this)[slot];
    return buffer.data + (line * buffer.line_stride + column * buffer.column_stride);
  }

  // Calls `body` with a value of the type that has the bits of a stored element.
  template <class Slot>
  JAXSCAN_DEVICE void with_bits_of(Slot slot, auto body) const {
    if constexpr (converts(Slot::kRole, Slot::kType, DType::kBF16)) {
      if (stored(slot) != Slot::kType) return body(u16{});
    } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kBool)) {
      if (stored(slot) != Slot::kType) return body(u8{});
    } else if constexpr (converts(Slot::kRole, Slot::kType, DType::kI32)) {
      if (stored(slot) != Slot::kType) return body(i32{});
    }
    body(Held<Slot>{});
  }

  // Calls `body(slot, bits)` for each array with this role that varies, with `bits` as above.
  template <class Op, Role kRole>
  JAXSCAN_DEVICE void for_each_varying(auto body) const {
    for_each_operand<Op>([&](auto slot) {
      if constexpr (decltype(slot)::kRole == kRole) {
        if (varies(slot)) with_bits_of(slot, [&](auto bits) { body(slot, bits); });
      }
    });
  }

  template <class Slot, class Bits>
  static JAXSCAN_DEVICE Held<Slot> hold(Slot, Bits bits) {
    if constexpr (kSame<Held<Slot>, float> && kSame<Bits, u16>) {
      return reinterpret<float>(u32(bits));
    } else {
      return bits;
    }
  }

  template <class Slot, class Bits, int kCount>
  static JAXSCAN_DEVICE Held<Slot> hold(Slot slot, const Stored<Bits, kCount>& stored, int i) {
    if constexpr (Stored<Bits, kCount>::kIsPaired) {
      return reinterpret<float>(stored.at[i / 2] >> (i % 2 * 16));
    } else {
      return hold(slot, stored.at[i]);
    }
  }

  template <class Slot>
  JAXSCAN_DEVICE ValueOf<Slot> decode(Slot slot, const Held<Slot>& held) const {
    if constexpr (kSame<Held<Slot>, float>) {
      if (stored(slot) == DType::kBF16) return BFloat16::widen(reinterpret<u32>(held));
      if (stored(slot) == DType::kF16) return widen_float16(u16(reinterpret<u32>(held)));
    }
    return unpack(held);
  }

  template <class Bits, class Slot, int kCount>
  JAXSCAN_DEVICE Stored<Bits, kCount> encode(Slot slot,
                                             const Tuple<Held<Slot>, kCount>& values) const {
    const bool is_brain = stored(slot) == DType::kBF16;
    Stored<Bits, kCount> bits;
    JAXSCAN_UNROLL(kCount)
    for (int i = 0; i < kCount; i += 1 + Stored<Bits, kCount>::kIsPaired) {
      if constexpr (Stored<Bits, kCount>::kIsPaired) {
        const float low = values.at[i], high = values.at[i + 1];
        bits.at[i / 2] = is_brain ? narrow_bfloat16(low, high) : narrow_float16(low, high);
      } else if constexpr (kSame<Bits, u16>) {
        bits.at[i] = is_brain ? narrow_bfloat16(values.at[i]) : narrow_float16(values.at[i]);
      } else {
        bits.at[i] = Bits(values.at[i]);
      }
    }
    return bits;
  }
};

}  // namespace jaxscan::cuda
