// float16 as a storage type. All arithmetic is float32, rounded once at the end.
#pragma once

#include <cstdint>

#include "arithmetic.h"

namespace qonnx {

struct Half {
  uint16_t bits;
};

QONNX_INLINE float ToFloat(float value) { return value; }

QONNX_INLINE float ToFloat(Half value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16, rest = value.bits & 0x7fffu;
  if (rest >= 0x7c00) return BitCast<float>(sign | 0x7f800000 | rest << 13);
  const float subnormal = static_cast<float>(rest) * 0x1p-24f;
  const uint32_t normal = (rest << 13) + ((127 - 15) << 23);
  return BitCast<float>(sign | (rest < 0x400 ? BitCast<uint32_t>(subnormal) : normal));
#endif
}

// For a type of whole numbers, `value` is one of them.
template <typename T>
QONNX_INLINE T FromFloat(float value) {
  return static_cast<T>(value);
}

template <>
QONNX_INLINE Half FromFloat<Half>(float value) {
#ifdef __CUDA_ARCH__
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = BitCast<uint32_t>(value), size = bits & 0x7fffffff;
  uint32_t rest;
  if (size >= BitCast<uint32_t>(65520.0f)) {
    rest = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (size < BitCast<uint32_t>(0x1p-14f)) {
    // Beside 0.5, one unit in the last place is the step of float16's subnormals.
    rest = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) - BitCast<uint32_t>(0.5f);
  } else {
    rest = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | rest)};
#endif
}

}  // namespace qonnx
