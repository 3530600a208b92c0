// From pixels of floats to codes of 8 or 16 bits, through the steps that a file has between them.
#pragma once

#include "cpu/isa/lanes.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {
namespace {

QONNX_INLINE F FloatStep(FloatSteps::Kind kind, F x, F number) {
  switch (kind) {
    case FloatSteps::kMul:
      return x * number;
    case FloatSteps::kDiv:
      return x / number;
    case FloatSteps::kAdd:
      return x + number;
    case FloatSteps::kMax:
      return Max(number, x);
    case FloatSteps::kMin:
      return Min(number, x);
    case FloatSteps::kHardSigmoid:
      return HardSigmoid(x);
    default:
      return HardSwish(x);
  }
}

void RunFloatSteps(const FloatSteps& given, const float* x, size_t pixels, size_t channels,
                   uint8_t* y) {
  typedef uint16_t Narrow __attribute__((vector_size(2 * kWidth)));
  const FloatSteps steps = given;  // A local copy cannot alias the result.
  const F low(-steps.zero), high((steps.gives_words ? UINT16_MAX : UINT8_MAX) - steps.zero);
  const I zero = Isa::Repeat(steps.zero);
  for (size_t first = 0; first < pixels * channels; first += channels) {
    ForVectors(channels, [&](size_t c, size_t count) QONNX_LAMBDA {
      F value = Isa::Load(x + first + c, count);
      for (size_t i = 0; i < steps.count; ++i) {
        value =
            FloatStep(steps.kinds[i], value, Isa::Load(steps.numbers + i * channels + c, count));
      }
      const I whole = Isa::Round(Min(Max(value, low), high));
      if (!steps.gives_words) return Isa::StoreCodes(y + first + c, whole, zero, count);
      const auto words = __builtin_convertvector(As<Words>(whole) + As<Words>(zero), Narrow);
      std::memcpy(y + 2 * (first + c), &words, 2 * count);
    });
  }
}

}  // namespace
}  // namespace qonnx::cpu
