// The forms of an integer dot product that instruction sets offer.
#pragma once

#include <cstdint>

namespace qonnx::cpu {

// How a 32-bit lane holds weights, and the codes that they are multiplied with.
enum Packing {
  // Four bytes. Without VNNI, x86 adds neighbouring products in int16, which can saturate.
  kQuads,
  // Two 16-bit values: always exact, and wide enough for weights less their zero point.
  kPairs,
  // As kQuads, but the sums stay in int16 for several steps, which only small numbers allow.
  kShortQuads,
};

inline int32_t PackPair(int low, int high) {
  return static_cast<int32_t>(uint32_t{uint16_t(low)} | uint32_t{uint16_t(high)} << 16);
}

inline int32_t PackQuad(const int (&w)[4]) {
  return PackPair(uint8_t(w[0]) | uint8_t(w[1]) << 8, uint8_t(w[2]) | uint8_t(w[3]) << 8);
}

}  // namespace qonnx::cpu
