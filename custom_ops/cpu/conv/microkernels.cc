#include "cpu/conv/depthwise_microkernel.h"
#include "cpu/conv/float_depthwise_microkernel.h"
#include "cpu/conv/float_steps_microkernel.h"
#include "cpu/conv/winograd_microkernel.h"
#ifdef QONNX_COMPILE_NEON
#include "cpu/conv/neon_depthwise.h"
#endif

namespace qonnx::cpu {
namespace {

// Sixteen pixels of sixteen channels. Four rounds of pairing rows that lie 8 apart transpose them.
QONNX_INLINE void InterleaveSquare(const uint8_t* x, size_t plane, size_t channels, uint8_t* y) {
  typedef uint8_t Row __attribute__((vector_size(16)));
  Row rows[16], next[16];
  QONNX_UNROLLED for (size_t c = 0; c < 16; ++c) rows[c] = Whole<Row>(x + c * plane);
  QONNX_UNROLLED for (size_t round = 0; round < 4; ++round) {
    QONNX_UNROLLED for (size_t i = 0; i < 8; ++i) {
      const Row a = rows[i], b = rows[i + 8];
      next[2 * i] = Row{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                        a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
      next[2 * i + 1] = Row{a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                            a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
    }
    QONNX_UNROLLED for (size_t i = 0; i < 16; ++i) rows[i] = next[i];
  }
  QONNX_UNROLLED for (size_t i = 0; i < 16; ++i) StoreWhole(y + i * channels, rows[i]);
}

// The compiler vectorizes the loops of these three.
void Interleave(const uint8_t* __restrict x, size_t plane, size_t pixels, size_t channels,
                uint8_t* __restrict y) {
  if (channels == 3) {
    for (size_t i = 0; i < pixels; ++i) {
      y[3 * i] = x[i], y[3 * i + 1] = x[plane + i], y[3 * i + 2] = x[2 * plane + i];
    }
  } else if (channels == 1) {
    std::memcpy(y, x, pixels);
  } else if (channels >= 16 && pixels >= 16) {
    // The last squares overlap the ones before.
    for (size_t i = 0; i < pixels; i += 16) {
      for (size_t c = 0; c < channels; c += 16) {
        const size_t pixel = Least(i, pixels - 16), channel = Least(c, channels - 16);
        InterleaveSquare(x + channel * plane + pixel, plane, channels,
                         y + pixel * channels + channel);
      }
    }
  } else {
    for (size_t i = 0; i < pixels; ++i) {
      for (size_t c = 0; c < channels; ++c) y[i * channels + c] = x[c * plane + i];
    }
  }
}

void Widen(const uint8_t* __restrict x, size_t count, int16_t* __restrict y) {
  for (size_t i = 0; i < count; ++i) y[i] = x[i];
}

typedef float Four __attribute__((vector_size(16)));
typedef int32_t FourSums __attribute__((vector_size(16)));

void ToPlanes(const Results& given, const float* bias, size_t pixels, float* __restrict y,
              size_t plane) {
  constexpr size_t kSide = 4;
  const Results from = given;
  const auto real = [&](size_t pixel, size_t c) QONNX_LAMBDA {
    return static_cast<float>(from.sums[pixel * from.stride + c]) * from.scale[c] + bias[c];
  };
  for (size_t c = 0; c < from.channels; c += kSide) {
    size_t pixel = 0;
    for (; c + kSide <= from.channels && pixel + kSide <= pixels; pixel += kSide) {
      const auto four = [&](size_t i) QONNX_LAMBDA {
        const auto sums = Whole<FourSums>(from.sums + (pixel + i) * from.stride + c);
        return __builtin_convertvector(sums, Four) * Whole<Four>(from.scale + c) +
               Whole<Four>(bias + c);
      };
      const Four p = four(0), q = four(1), r = four(2), s = four(3);
      const Four low{p[0], q[0], p[1], q[1]}, high{p[2], q[2], p[3], q[3]};
      const Four next_low{r[0], s[0], r[1], s[1]}, next_high{r[2], s[2], r[3], s[3]};
      float* const to = y + c * plane + pixel;
      StoreWhole(to, Four{low[0], low[1], next_low[0], next_low[1]});
      StoreWhole(to + plane, Four{low[2], low[3], next_low[2], next_low[3]});
      StoreWhole(to + 2 * plane, Four{high[0], high[1], next_high[0], next_high[1]});
      StoreWhole(to + 3 * plane, Four{high[2], high[3], next_high[2], next_high[3]});
    }
    for (size_t j = c; j < Least(c + kSide, from.channels); ++j) {
      for (size_t i = pixel; i < pixels; ++i) y[j * plane + i] = real(i, j);
    }
  }
}

void ToPixels(const Results& given, const float* bias, size_t pixels, float* y, size_t stride) {
  const Results from = given;
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    ForVectors(from.channels, [&](size_t c, size_t count) QONNX_LAMBDA {
      const F sums = Isa::ToFloats(Isa::LoadInts(from.sums + pixel * from.stride + c));
      const F real = sums * Isa::Load(from.scale + c, count) + Isa::Load(bias + c, count);
      Isa::Store(y + pixel * stride + c, real, count);
    });
  }
}

template <typename On>
void AddDepthwiseQuads(ConvConfig& config) {
  if constexpr (On::kHasQuads && !On::kQuadsSaturate) config.depthwise[kQuads] = Depthwise<kQuads>;
}

}  // namespace

template <>
ConvConfig ConfigFor<ConvConfig, kCompiledTarget>() {
  ConvConfig config{};
  config.depthwise[kPairs] = Depthwise<kPairs>;
  AddDepthwiseQuads<Isa>(config);
  config.float_depthwise = FloatDepthwise;
  config.winograd_input[kTwoOnBytes] = WinogradInputs<2, Bytes>;
  config.winograd_input[kTwo] = WinogradInputs<2, UnsignedShorts>;
  config.winograd_input[kFour] = WinogradInputs<4, UnsignedShorts>;
  config.winograd_output[kTwoOnBytes] = config.winograd_output[kTwo] = WinogradOutputs<2>;
  config.winograd_output[kFour] = WinogradOutputs<4>;
  config.interleave = Interleave;
  config.widen = Widen;
  config.to_planes = ToPlanes;
  config.to_pixels = ToPixels;
  config.float_steps = RunFloatSteps;
#ifdef QONNX_COMPILE_NEON
  UseArmDots(config);
#endif
  return config;
}

}  // namespace qonnx::cpu
