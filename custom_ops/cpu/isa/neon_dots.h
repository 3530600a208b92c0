// Arm's optional dot products of bytes. In assembly they need no compiler flag, so the one NEON
// target holds them, and nothing around them can come to need a newer CPU.
#pragma once

#include "cpu/isa/lanes.h"

// With GCC the directive lasts, so there it must not take away what -mcpu has added.
#if defined(__ARM_FEATURE_DOTPROD) && !defined(__clang__)
#define QONNX_WITH_DOTS ".arch_extension i8mm\n"
#else
#define QONNX_WITH_DOTS ".arch armv8.6-a\n"
#endif

namespace qonnx::cpu {
namespace {

// sdot takes signed bytes on both sides, so it gets each code less 128.
struct NeonDot : Neon {
  static QONNX_INLINE I Flip(I codes) { return As<I>(As<Bytes>(codes) ^ 128); }

  // To each lane, the products of its four signed bytes in `a` and in `b`.
  static QONNX_INLINE I AddSigned(I sums, I a, I b) {
    asm(QONNX_WITH_DOTS "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
  // The same, with one lane of `b` in the place of each.
  template <int kLane>
  static QONNX_INLINE I AddSigned(I sums, I a, I b) {
    asm(QONNX_WITH_DOTS "sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(a), "w"(b), "n"(kLane));
    return sums;
  }
};

// Two pixels, with the two codes of each channel side by side.
struct SideBySide {
  uint16x8_t low, high;

  template <typename Vector>
  QONNX_INLINE SideBySide(Vector a, Vector b)
      : low(As<uint16x8_t>(vzip1q_u8(As<uint8x16_t>(a), As<uint8x16_t>(b)))),
        high(As<uint16x8_t>(vzip2q_u8(As<uint8x16_t>(a), As<uint8x16_t>(b)))) {}
};

// Four pixels, with a lane for each channel.
QONNX_INLINE void ToLanes(const SideBySide& a, const SideBySide& b, I (&lanes)[4]) {
  lanes[0] = As<I>(vzip1q_u16(a.low, b.low)), lanes[1] = As<I>(vzip2q_u16(a.low, b.low));
  lanes[2] = As<I>(vzip1q_u16(a.high, b.high)), lanes[3] = As<I>(vzip2q_u16(a.high, b.high));
}

struct NeonI8mm : Neon {
  // Two rows of eight codes by two channels of eight weights. The first row's sums come first.
  static QONNX_INLINE I AddSquare(I sums, I codes, I weights) {
    asm(QONNX_WITH_DOTS "usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(weights));
    return sums;
  }
};

}  // namespace
}  // namespace qonnx::cpu
