// Whole vectors of floats, from and to the narrower types in which they are stored.
#pragma once

#include "cpu/isa/lanes.h"
#include "half.h"

namespace qonnx::cpu {
namespace {

QONNX_INLINE F LoadFloats(const float* from) { return Whole<F>(from); }
QONNX_INLINE void StoreFloats(float* to, F x) { StoreWhole(to, x); }

// As `value + 128`.
QONNX_INLINE void StoreFloats(uint8_t* to, F x) {
  Isa::StoreCodes(to, Isa::Round(x), Isa::Repeat(128), kWidth);
}
QONNX_INLINE F LoadFloats(const uint8_t* from) {
  return Isa::ToFloats(Isa::Widen<0>(from)) - F(128.0f);
}

#if defined(QONNX_COMPILE_AVX512) || defined(QONNX_COMPILE_AVX512VNNI)
QONNX_INLINE F LoadFloats(const Half* from) { return _mm512_cvtph_ps(Whole<__m256i>(from)); }
QONNX_INLINE void StoreFloats(Half* to, F x) { StoreWhole(to, _mm512_cvtps_ph(x.lanes, 0)); }
#elif defined(QONNX_COMPILE_AVX2) || defined(QONNX_COMPILE_AVXVNNI)
QONNX_INLINE F LoadFloats(const Half* from) { return _mm256_cvtph_ps(Whole<__m128i>(from)); }
QONNX_INLINE void StoreFloats(Half* to, F x) { StoreWhole(to, _mm256_cvtps_ph(x.lanes, 0)); }
#else
QONNX_INLINE F LoadFloats(const Half* from) {
  float lanes[kWidth];
  for (size_t i = 0; i < kWidth; ++i) lanes[i] = ToFloat(from[i]);
  return Whole<F>(lanes);
}
QONNX_INLINE void StoreFloats(Half* to, F x) {
  float lanes[kWidth];
  StoreWhole(lanes, x);
  for (size_t i = 0; i < kWidth; ++i) to[i] = FromFloat<Half>(lanes[i]);
}
#endif

}  // namespace
}  // namespace qonnx::cpu
