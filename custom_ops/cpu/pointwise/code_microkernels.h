// The pointwise loops on uint8 codes. An output may be one of the inputs.
#pragma once

#include "cpu/isa/bytes.h"
#include "cpu/pointwise/config.h"

namespace qonnx::cpu {

template <typename Isa>
struct CodeLoops {
  using I = typename Isa::I;

  template <typename Parameters>
  static void Apply(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count,
                    const Parameters& parameters) {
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

  static void MultiplyChannels(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t pixels,
                               size_t channels, const Product& product) {
    using F = typename Isa::F;
    const Product p = product;  // A local copy cannot alias `y`.
    ForChannelVectors(channels, [&](size_t first, size_t count) QONNX_LAMBDA {
      const I right = Isa::LoadBytes(b + first, count);
      const auto real = [](I bytes, int part)
                            QONNX_LAMBDA { return Isa::ToFloats(Isa::Unpack(bytes, part)); };
      const F gates[4] = {real(right, 0), real(right, 1), real(right, 2), real(right, 3)};
      for (size_t at = first; at < pixels * channels; at += channels) {
        const I left = Isa::LoadBytes(a + at, count);
        const auto quarter = [&](int part) QONNX_LAMBDA {
          return Isa::Round(Combine(p, real(left, part), gates[part]));
        };
        Isa::StoreBytes(y + at, Isa::Pack(quarter(0), quarter(1), quarter(2), quarter(3)), count);
      }
    });
  }

  static void SumPixels(const uint8_t* x, size_t pixels, size_t stride, size_t channels, float zero,
                        float scale, float* sums) {
    using F = typename Isa::F;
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

  static void SumCodes(const uint8_t* x, size_t pixels, size_t stride, size_t channels,
                       uint32_t* sums) {
    constexpr size_t kPixelsIn16Bits = 256;
    for (size_t c = 0; c < channels; ++c) sums[c] = 0;
    for (size_t start = 0; start < pixels; start += kPixelsIn16Bits) {
      const size_t end = Least(pixels, start + kPixelsIn16Bits);
      for (size_t first = 0; first < channels; first += kBytes) {
        const size_t count = Least(channels - first, kBytes);
        UnsignedShorts even{}, odd{};
        for (size_t at = start * stride + first; at < end * stride; at += stride) {
          // A whole vector is quicker, wherever it stays inside.
          const bool fits = at + kBytes <= (pixels - 1) * stride + channels;
          const I codes = Isa::LoadBytes(x + at, fits ? kBytes : count);
          even += As<UnsignedShorts>(Isa::EvenBytes(codes));
          odd += As<UnsignedShorts>(Isa::OddBytes(codes));
        }
        uint16_t both[kBytes];
        for (size_t i = 0; i < kBytes / 2; ++i) both[2 * i] = even[i], both[2 * i + 1] = odd[i];
        for (size_t i = 0; i < count; ++i) sums[first + i] += both[i];
      }
    }
  }

  static void AverageSums(const uint32_t* sums, uint8_t* y, size_t count, size_t pixels,
                          const Average& average) {
    using F = typename Isa::F;
    const F factor(average.x_scale / (average.y_scale * float(pixels)));
    const auto zeros = static_cast<uint32_t>(pixels * average.x_zero);
    for (size_t first = 0; first < count; first += kWidth) {
      const size_t lanes = Least(count - first, kWidth);
      int32_t centred[kWidth] = {};
      for (size_t i = 0; i < lanes; ++i) centred[i] = static_cast<int32_t>(sums[first + i] - zeros);
      const F steps = Isa::ToFloats(Isa::LoadInts(centred)) * factor;
      Isa::StoreCodes(y + first, Isa::Round(Min(Max(steps, F(-255.0f)), F(255.0f))),
                      Isa::Repeat(average.y_zero), lanes);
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
