// The pointwise microkernels of one instruction set. Each runs on one thread.
#pragma once

#include "jobs/pointwise.h"
#include "jobs/pooling.h"

namespace qonnx::cpu {

using FloatLoop = void(const float* x, float* y, size_t count);
// The parameters hold one value for the whole run, or one for each element if `per_element`.
template <typename Output>
using PactLoop = void(const float* x, Output* y, size_t count, const PactParameters&,
                      bool per_element);
template <typename Parameters>
using CodeLoop = void(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count,
                      const Parameters&);

enum CurveShape { kHardSwishCurve, kSiluCurve, kStraightCurve, kCurveShapes };

// clamp(rint(x * gain * gate(x * slope)) + y_zero, least, most), for x = code - x_zero. By the
// shape, gate(t) is clamp(t + 1/2, 0, 1), or 1 / (1 + 2^t), or 1.
struct Curves {
  // The arrays go on for so many values, with the first channels again.
  static constexpr size_t kOverhang = 64;

  const float *slopes, *gains;
  size_t channels;
  float x_zero;
  uint8_t y_zero, least, most;
};
// In place, from the first channel of a pixel on.
using CurveLoop = void(uint8_t* codes, size_t count, const Curves&);

struct PointwiseConfig {
  FloatLoop* hard_sigmoid;
  FloatLoop* hard_swish;
  PactLoop<float>* pact;
  PactLoop<uint8_t>* pact_codes;
  void (*scaled_codes)(const float* x, const float* factors, uint8_t* y, size_t count, float step,
                       int32_t zero);
  void (*quantize)(const float* x, uint8_t* y, size_t count, float step, int32_t zero);

  void (*clamp)(const uint8_t* x, uint8_t* y, size_t count, uint8_t least, uint8_t most);
  CurveLoop* curves[kCurveShapes];
  CodeLoop<Product>* multiply;
  CodeLoop<Sum>* add;
  // `b` has one code for each channel. `y` is not `a`.
  void (*multiply_channels)(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t pixels,
                            size_t channels, const Product&);
  // For each channel, the sum of its dequantized codes, taken pixel by pixel.
  void (*sum_pixels)(const uint8_t* x, size_t pixels, size_t stride, size_t channels, float zero,
                     float scale, float* sums);
  // For each channel, the sum of its codes.
  void (*sum_codes)(const uint8_t* x, size_t pixels, size_t stride, size_t channels,
                    uint32_t* sums);
  // Average::OfImage
  void (*average_sums)(const uint32_t* sums, uint8_t* y, size_t count, size_t pixels,
                       const Average&);
};

}  // namespace qonnx::cpu
