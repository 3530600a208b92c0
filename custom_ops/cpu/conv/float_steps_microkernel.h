// From pixels of floats to codes of 8 or 16 bits, through the steps that a file has between them.
#pragma once

#include "cpu/isa/lanes.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {
namespace {

template <size_t kPixels>
QONNX_INLINE void RunOnPixels(const FloatSteps& steps, const float* x, size_t channels,
                              uint8_t* y) {
  typedef uint16_t Narrow __attribute__((vector_size(2 * kWidth)));
  const F low(-steps.zero), high((steps.gives_words ? UINT16_MAX : UINT8_MAX) - steps.zero);
  const I zero = Isa::Repeat(steps.zero);
  ForVectors(channels, [&](size_t c, size_t count) QONNX_LAMBDA {
    F values[kPixels];
    QONNX_UNROLLED for (size_t p = 0; p < kPixels; ++p) values[p] =
        Isa::Load(x + p * channels + c, count);
    for (size_t i = 0; i < steps.count; ++i) {
      FloatSteps::Apply(steps.kinds[i], values, Isa::Load(steps.numbers + i * channels + c, count));
    }
    QONNX_UNROLLED for (size_t p = 0; p < kPixels; ++p) {
      const I whole = Isa::Round(Min(Max(values[p], low), high));
      if (steps.gives_words) {
        const auto words = __builtin_convertvector(As<Words>(whole) + As<Words>(zero), Narrow);
        std::memcpy(y + 2 * (p * channels + c), &words, 2 * count);
      } else {
        Isa::StoreCodes(y + p * channels + c, whole, zero, count);
      }
    }
  });
}

void RunFloatSteps(const FloatSteps& given, const float* x, size_t pixels, size_t channels,
                   uint8_t* y) {
  constexpr size_t kTogether = 7;
  const FloatSteps steps = given;  // A local copy cannot alias the result.
  const size_t bytes = channels << steps.gives_words;
  size_t i = 0;
  for (; i + kTogether <= pixels; i += kTogether) {
    RunOnPixels<kTogether>(steps, x + i * channels, channels, y + i * bytes);
  }
  for (; i < pixels; ++i) RunOnPixels<1>(steps, x + i * channels, channels, y + i * bytes);
}

}  // namespace
}  // namespace qonnx::cpu
