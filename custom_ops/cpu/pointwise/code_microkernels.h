// The pointwise loops on uint8 codes. An output may be one of the inputs.
#pragma once

#include "cpu/pointwise/config.h"

namespace qonnx::cpu {

template <typename Isa>
struct CodeLoops {
  using I = typename Isa::I;

  template <typename Parameters>
  static void Apply(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count,
                    const Parameters& parameters) {
    constexpr size_t kBytes = sizeof(I);
    const Parameters p = parameters;  // A local copy cannot alias `y`.
    const auto step = [&](size_t i, size_t bytes) __attribute__((always_inline)) {
      const I left = Isa::LoadBytes(a + i, bytes), right = Isa::LoadBytes(b + i, bytes);
      const auto quarter = [&](int part) __attribute__((always_inline)) {
        return Isa::Round(Combine(p, Isa::ToFloats(Isa::Unpack(left, part)),
                                  Isa::ToFloats(Isa::Unpack(right, part))));
      };
      Isa::StoreBytes(y + i, Isa::Pack(quarter(0), quarter(1), quarter(2), quarter(3)), bytes);
    };
    size_t i = 0;
    for (; i + kBytes <= count; i += kBytes) step(i, kBytes);
    if (i < count) step(i, count - i);
  }

  static void SumPixels(const uint8_t* x, size_t pixels, size_t stride, size_t channels, float zero,
                        float scale, float* sums) {
    using F = typename Isa::F;
    constexpr size_t kBytes = sizeof(I);
    uint8_t counting[kBytes];
    for (size_t i = 0; i < kBytes; ++i) counting[i] = static_cast<uint8_t>(i);
    for (size_t first = 0; first < channels; first += kBytes) {
      const size_t count = channels - first < kBytes ? channels - first : kBytes;
      F parts[4] = {F(0.0f), F(0.0f), F(0.0f), F(0.0f)};
      for (size_t pixel = 0; pixel < pixels; ++pixel) {
        const I codes = Isa::LoadBytes(x + pixel * stride + first, count);
        QONNX_UNROLLED for (int part = 0; part < 4; ++part) {
          parts[part] =
              parts[part] + (Isa::ToFloats(Isa::Unpack(codes, part)) - F(zero)) * F(scale);
        }
      }
      QONNX_UNROLLED for (int part = 0; part < 4; ++part) {
        int32_t channel[Isa::kWidth];
        float sum[Isa::kWidth];
        Isa::StoreInts(channel, Isa::Unpack(Isa::LoadBytes(counting, kBytes), part));
        Isa::Store(sum, parts[part], Isa::kWidth);
        for (size_t i = 0; i < Isa::kWidth; ++i) {
          if (static_cast<size_t>(channel[i]) < count) sums[first + channel[i]] = sum[i];
        }
      }
    }
  }

  // The compiler vectorizes it.
  static void Clamp(const uint8_t* x, uint8_t* y, size_t count, uint8_t least, uint8_t most) {
    for (size_t i = 0; i < count; ++i) {
      const uint8_t raised = x[i] < least ? least : x[i];
      y[i] = raised > most ? most : raised;
    }
  }
};

}  // namespace qonnx::cpu
