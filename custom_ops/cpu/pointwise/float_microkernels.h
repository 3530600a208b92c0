// The pointwise loops on floats.
#pragma once

#include <type_traits>

#include "arithmetic.h"
#include "cpu/pointwise/config.h"

namespace qonnx::cpu {

template <typename Isa>
struct FloatLoops {
  using F = typename Isa::F;

  template <typename Output, typename Function>
  static QONNX_INLINE void Map(const float* x, Output* y, size_t count, Function function) {
    constexpr size_t kWidth = Isa::kWidth;
    size_t i = 0;
    for (; i + kWidth <= count; i += kWidth) {
      Isa::Store(y + i, function(Isa::Load(x + i, kWidth), i, kWidth), kWidth);
    }
    if (const size_t rest = count - i) {
      Isa::Store(y + i, function(Isa::Load(x + i, rest), i, rest), rest);
    }
  }

  static void HardSigmoidLoop(const float* x, float* y, size_t count) {
    Map(x, y, count, [](F value, size_t, size_t) { return HardSigmoid(value); });
  }

  static void HardSwishLoop(const float* x, float* y, size_t count) {
    Map(x, y, count, [](F value, size_t, size_t) { return HardSwish(value); });
  }

  template <typename Output>
  static void Pact(const float* x, Output* y, size_t count, const PactParameters& parameters,
                   bool per_element) {
    const PactParameters p = parameters;  // A local copy cannot alias `y`.
    const F half(p.half), top(p.top), zero(p.zero);
    const auto quantize = [=](F value, F low, F step, F scale, F offset) {
      const F code = PactCode(value, low, step, half, top);
      return std::is_same_v<Output, float> ? PactLevel(code, zero, scale, offset) : code;
    };
    if (per_element) {
      Map(x, y, count, [=](F value, size_t i, size_t lanes) {
        return quantize(value, Isa::Load(p.low + i, lanes), Isa::Load(p.step + i, lanes),
                        Isa::Load(p.scale + i, lanes), Isa::Load(p.offset + i, lanes));
      });
    } else {
      const F low(*p.low), step(*p.step), scale(*p.scale), offset(*p.offset);
      Map(x, y, count,
          [=](F value, size_t, size_t) { return quantize(value, low, step, scale, offset); });
    }
  }

  static void ScaledCodes(const float* x, const float* factors, uint8_t* y, size_t count,
                          float step, int32_t zero) {
    constexpr size_t kWidth = Isa::kWidth;
    const auto quantize = [=](size_t i, size_t lanes) __attribute__((always_inline)) {
      const F steps = Isa::Load(x + i, lanes) * Isa::Load(factors + i, lanes) / F(step);
      const F limited = Min(Max(steps, F(-255.0f)), F(255.0f));
      Isa::StoreCodes(y + i, Isa::Round(limited), Isa::Repeat(zero), lanes);
    };
    size_t i = 0;
    for (; i + kWidth <= count; i += kWidth) quantize(i, kWidth);
    if (i < count) quantize(i, count - i);
  }
};

}  // namespace qonnx::cpu
