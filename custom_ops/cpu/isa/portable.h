// Plain C++ with one lane, which also defines what every other Isa computes.
#pragma once

#include <cmath>
#include <cstring>

#include "arithmetic.h"
#include "cpu/isa/instruction_set.h"
#include "cpu/isa/packing.h"

namespace qonnx::cpu {
namespace {

struct Portable {
  static constexpr Target kTarget = Target::kPortable;
  using F = float;
  // 32-bit lanes that wrap round, which also serve as four bytes each.
  using I = uint32_t;
  static constexpr size_t kWidth = 1;
  // Whether there is AddQuads, a dot product of four bytes, and whether it passes through int16.
  // Where it does, there is also AddShortQuads, which leaves two 16-bit sums in each lane.
  static constexpr bool kHasQuads = false, kQuadsSaturate = false;
  // How many vectors of channels wide a GEMM's tile is, to fit the registers.
  static constexpr size_t kTileVectors = 4;

  // Each `count` says how many lanes, or bytes, to touch.
  static F Load(const float* from, size_t) { return *from; }
  template <typename Output>
  static void Store(Output* to, F value, size_t) {
    *to = static_cast<Output>(value);
  }
  static I LoadInts(const int32_t* from) { return *from; }
  static void StoreInts(int32_t* to, I value) { *to = static_cast<int32_t>(value); }
  static I LoadBytes(const uint8_t* from, size_t count) {
    I bytes = 0;
    std::memcpy(&bytes, from, count);
    return bytes;
  }
  static void StoreBytes(uint8_t* to, I bytes, size_t count) { std::memcpy(to, &bytes, count); }
  static I Repeat(int32_t value) { return value; }

  static F ToFloats(I value) { return static_cast<float>(static_cast<int32_t>(value)); }
  static I Round(F value) { return static_cast<int32_t>(std::nearbyint(Max(value, -0x1p31f))); }
  static I Saturate(int64_t value) { return value < 0 ? 0 : value > 255 ? 255 : value; }
  static void StoreCodes(uint8_t* to, I codes, I zero, size_t) {
    *to = Saturate(int64_t{static_cast<int32_t>(codes)} + zero);
  }
  // A quarter of the bytes, one to a lane. Pack saturates four of those, and restores the order.
  static I Unpack(I bytes, int part) { return bytes >> 8 * part & 255; }
  static I Pack(int32_t a, int32_t b, int32_t c, int32_t d) {
    return Saturate(a) | Saturate(b) << 8 | Saturate(c) << 16 | Saturate(d) << 24;
  }
  // As Pack, but the lanes of `a` come first, and the 16-bit `zero` is added to each.
  static I PackInOrder(int32_t a, int32_t b, int32_t c, int32_t d, I zero_pairs) {
    const int64_t zero = zero_pairs & 255;
    return Pack(Saturate(a + zero), Saturate(b + zero), Saturate(c + zero), Saturate(d + zero));
  }

  static I EvenBytes(I bytes) { return bytes & 0x00ff00ff; }
  static I OddBytes(I bytes) { return EvenBytes(bytes >> 8); }
  // To each lane, the dot product of its two 16-bit values in `a` and in `b`.
  static I AddPairs(I sums, I a, I b) {
    const auto product = [&](int shift) { return int16_t(a >> shift) * int16_t(b >> shift); };
    return sums + product(0) + product(16);
  }
  // One byte to each lane, shifted left.
  template <int kShift>
  static I Widen(const uint8_t* from) {
    return I{*from} << kShift;
  }
  // Drops each lane's lowest bits, to make room for `top`.
  template <int kBits>
  static I ShiftIn(I lanes, I top) {
    return lanes >> kBits | top;
  }
};

}  // namespace
}  // namespace qonnx::cpu
