// More primitives for TargetIsa, in the compiler's own vector types, so that one form serves all.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/isa/target.h"

namespace qonnx::cpu {
namespace {

using Isa = TargetIsa;
using F = Isa::F;
using I = Isa::I;
constexpr size_t kWidth = Isa::kWidth;

typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kWidth)));
typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kWidth)));

template <typename To, typename From>
QONNX_INLINE To As(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <typename Vector>
QONNX_INLINE Vector Whole(const void* from) {
  Vector vector;
  std::memcpy(static_cast<void*>(&vector), from, sizeof vector);
  return vector;
}

template <typename Vector>
QONNX_INLINE void StoreWhole(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

QONNX_INLINE size_t Least(size_t a, size_t b) { return a < b ? a : b; }
QONNX_INLINE I RepeatQuad(const void* from) { return Isa::Repeat(Whole<int32_t>(from)); }
QONNX_INLINE F Abs(F x) { return As<F>(As<Words>(x) & 0x7fffffff); }

// Calls body(first, count) for each vector of `size` elements.
template <typename Body>
QONNX_INLINE void ForVectors(size_t size, Body body) {
  size_t i = 0;
  for (; i + kWidth <= size; i += kWidth) body(i, kWidth);
  if (i < size) body(i, size - i);
}

#define QONNX_LAMBDA __attribute__((always_inline))

// Calls body with `count`, from 1 to kMost, as a constant.
template <size_t kMost, typename Body>
QONNX_INLINE void WithConstant(size_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(std::integral_constant<size_t, kMost>());
}

// Calls body(first, count) for tiles that cover `rows`, with `count` as a constant.
template <size_t kMost, typename Body>
QONNX_INLINE void ForTiles(size_t rows, Body body, size_t first = 0) {
  for (; first + kMost <= rows; first += kMost) {
    body(first, std::integral_constant<size_t, kMost>());
  }
  if constexpr (kMost > 1) ForTiles<(kMost > 2 ? kMost - 2 : 1)>(rows, body, first);
}

// Combines the halves of a vector until one lane is left.
template <size_t kLanes = kWidth, typename Vector, typename Combine>
QONNX_INLINE float Fold(Vector vector, Combine combine) {
  if constexpr (kLanes == 1) {
    return As<float>(vector);
  } else {
    typedef float Half __attribute__((vector_size(2 * kLanes)));
    Half low, high;
    std::memcpy(&low, &vector, sizeof low);
    std::memcpy(&high, reinterpret_cast<const char*>(&vector) + sizeof low, sizeof high);
    return Fold<kLanes / 2>(combine(low, high), combine);
  }
}

QONNX_INLINE float SumOfLanes(F x) {
  return Fold(x, [](auto a, auto b) QONNX_LAMBDA { return a + b; });
}

QONNX_INLINE float LargestLane(F x) {
  return Fold(x, [](auto a, auto b) QONNX_LAMBDA { return a > b ? a : b; });
}

// The highest power comes first.
template <size_t kCount>
QONNX_INLINE F Polynomial(const float (&coefficients)[kCount], F x) {
  F y(coefficients[0]);
  QONNX_UNROLLED for (size_t i = 1; i < kCount; ++i) y = Fma(y, x, F(coefficients[i]));
  return y;
}

constexpr float kExp2Minimax[] = {0.00132646515f, 0.009671519f, 0.0555073399f,
                                  0.24022242f,    0.693146977f, 1.0f};
// Beside this, the last bits are the nearest whole number plus the bias of a float's exponent.
constexpr float kExp2Shift = 0x1.8p23f + 127;

// 2^x within 2e-7 of itself, for x from -126 to 127. It gives 0 for -127, and NaN for NaN.
QONNX_INLINE F Exp2(F x) {
  const F shift(kExp2Shift), whole = x + shift;
  return Polynomial(kExp2Minimax, x - (whole - shift)) * As<F>(As<Words>(whole) << 23);
}

// To each lane, the products of its four unsigned and four signed bytes. kPairs never saturates.
template <Packing kPacking, typename On = Isa>
QONNX_INLINE I AddProducts(I sums, I unsigned_bytes, I signed_bytes) {
  if constexpr (kPacking == kQuads && On::kHasQuads) {
    return On::AddQuads(sums, unsigned_bytes, signed_bytes);
  } else {
    const Shorts even = As<Shorts>(As<UnsignedShorts>(signed_bytes) << 8) >> 8;
    sums = On::AddPairs(sums, On::EvenBytes(unsigned_bytes), As<I>(even));
    return On::AddPairs(sums, On::OddBytes(unsigned_bytes), As<I>(As<Shorts>(signed_bytes) >> 8));
  }
}

// A panel is as many channels as a tile has.
constexpr size_t kPanelVectors = Isa::kTileVectors, kPanel = kPanelVectors * kWidth;
constexpr size_t kQuadBytes = 4 * kPanel;

}  // namespace
}  // namespace qonnx::cpu
