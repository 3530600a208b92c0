// The pointwise loops on floats.
#pragma once

#include <type_traits>

#include "arithmetic.h"
#include "cpu/isa/packing.h"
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
    ToCodes(y, count, step, zero, [=](size_t i, size_t lanes) __attribute__((always_inline)) {
      return Isa::Load(x + i, lanes) * Isa::Load(factors + i, lanes);
    });
  }

  static void Quantize(const float* x, uint8_t* y, size_t count, float step, int32_t zero) {
    ToCodes(y, count, step, zero, [=](size_t i, size_t lanes) __attribute__((always_inline)) {
      return Isa::Load(x + i, lanes);
    });
  }

  template <typename Read>
  static QONNX_INLINE void ToCodes(uint8_t* y, size_t count, float step, int32_t zero, Read read) {
    constexpr size_t kWidth = Isa::kWidth;
    const auto rounded = [=](size_t i, size_t lanes) __attribute__((always_inline)) {
      return Isa::Round(Min(Max(read(i, lanes) / F(step), F(-255.0f)), F(255.0f)));
    };
    size_t i = 0;
    for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
      const auto codes = Isa::PackInOrder(
          rounded(i, kWidth), rounded(i + kWidth, kWidth), rounded(i + 2 * kWidth, kWidth),
          rounded(i + 3 * kWidth, kWidth), Isa::Repeat(PackPair(zero, zero)));
      Isa::StoreBytes(y + i, codes, 4 * kWidth);
    }
    for (; i < count; i += kWidth) {
      const size_t lanes = count - i < kWidth ? count - i : kWidth;
      Isa::StoreCodes(y + i, rounded(i, lanes), Isa::Repeat(zero), lanes);
    }
  }
};

}  // namespace qonnx::cpu
