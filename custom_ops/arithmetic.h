// What each op computes on one value, in the operation order of its ONNX body.
//
// F is float, on the host or on a CUDA device, or a vector of floats with the same operators.
// Build with floating-point contraction off and exact division, or the bits will differ.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define QONNX_INLINE __host__ __device__ __forceinline__
#else
#define QONNX_INLINE inline __attribute__((always_inline))
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#if defined(__CUDA_ARCH__)
#define QONNX_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__)
#define QONNX_UNROLLED
#else
#define QONNX_UNROLLED _Pragma("GCC unroll 16")
#endif

#ifdef __CUDA_ARCH__
#define QONNX_NOT_UNROLLED _Pragma("unroll 1")
#else
#define QONNX_NOT_UNROLLED
#endif

namespace qonnx {

template <typename To, typename From>
QONNX_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Both give `b` when either argument is NaN, as the x86 instructions do.
QONNX_INLINE float Max(float a, float b) { return a > b ? a : b; }
QONNX_INLINE float Min(float a, float b) { return a < b ? a : b; }
#ifdef __CUDA_ARCH__
QONNX_INLINE float Truncate(float a) { return truncf(a); }
#else
QONNX_INLINE float Truncate(float a) { return static_cast<float>(static_cast<int>(a)); }
#endif
QONNX_INLINE float Fma(float a, float b, float c) { return fmaf(a, b, c); }

// round(steps) + zero, ties to even, from 0 to `top`. NaN gives 0. Beside 1.5 * 2^23 a float's last
// bits are a whole number, which spares a conversion that is slow on a GPU.
QONNX_INLINE uint16_t RoundToCode(float steps, int32_t zero, int32_t top) {
  const float limited = fminf(fmaxf(steps, float(-zero)), float(top - zero));
  return static_cast<uint16_t>(BitCast<uint32_t>(limited + 0x1.8p23f) + zero);
}

QONNX_INLINE uint8_t RoundToCode(float steps, int32_t zero) {
  return static_cast<uint8_t>(RoundToCode(steps, zero, UINT8_MAX));
}

// `top` is the largest code. NaN gives code 0, as it does in onnxruntime's QuantizeLinear.
template <typename F>
QONNX_INLINE F PactCode(F x, F low, F step, F half, F top) {
  // Clamping first is exact since `top` is whole, and lets truncation stand in for floor.
  return Truncate(Min(Max((x - low) / step + half, F(0.0f)), top));
}

template <typename F>
QONNX_INLINE F PactLevel(F code, F zero, F scale, F offset) {
  return (code - zero) * scale + offset;
}

// NaN passes through.
template <typename F>
QONNX_INLINE F ShiftedRelu6(F x) {
  return Min(F(6.0f), Max(F(0.0f), x + F(3.0f)));
}

template <typename F>
QONNX_INLINE F HardSigmoid(F x) {
  return ShiftedRelu6(x) / F(6.0f);
}

template <typename F>
QONNX_INLINE F HardSwish(F x) {
  return x * ShiftedRelu6(x) / F(6.0f);
}

// Codes are multiplied and added as onnxruntime does it on x86 with AVX2. Each result is yet to be
// rounded to the nearest code.
struct Product {
  float a_zero, b_zero, scale, y_zero;
};

struct Sum {
  float a_ratio, b_ratio, offset;
};

template <typename F>
QONNX_INLINE F Combine(const Product& p, F a, F b) {
  return (a - F(p.a_zero)) * (b - F(p.b_zero)) * F(p.scale) + F(p.y_zero);
}

template <typename F>
QONNX_INLINE F Combine(const Sum& s, F a, F b) {
  return Fma(a, F(s.a_ratio), Fma(b, F(s.b_ratio), F(s.offset)));
}

}  // namespace qonnx
