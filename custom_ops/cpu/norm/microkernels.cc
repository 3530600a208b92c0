#include "cpu/linear/quantize.h"
#include "cpu/norm/config.h"

namespace qonnx::cpu {
namespace {

// Of term(place, count), whose lanes past `count` are 0. Four sums hide the latency of adding.
template <typename Term>
QONNX_INLINE float Mean(size_t width, Term term) {
  F sums[4] = {F(0.0f), F(0.0f), F(0.0f), F(0.0f)};
  size_t at = 0;
  for (; at + 4 * kWidth <= width; at += 4 * kWidth) {
    QONNX_UNROLLED for (size_t i = 0; i < 4; ++i) sums[i] = sums[i] + term(at + i * kWidth, kWidth);
  }
  ForVectors(width - at,
             [&](size_t i, size_t count) QONNX_LAMBDA { sums[0] = sums[0] + term(at + i, count); });
  return SumOfLanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(width);
}

void Normalize(const Normalization& normalization, const float* x, size_t rows, float* y,
               uint8_t* codes) {
  const Normalization n = normalization;  // A local copy cannot alias the results.
  const Quantize quantize(n.quantizer);
  for (size_t row = 0; row < rows * n.width; row += n.width) {
    const auto value = [&](size_t i, size_t count)
                           QONNX_LAMBDA { return Isa::Load(x + row + i, count); };
    alignas(64) float means[kWidth];
    const F mean(n.is_centred ? Mean(n.width, value) : 0.0f);
    StoreWhole(means, mean);
    const float variance = Mean(n.width, [&](size_t i, size_t count) QONNX_LAMBDA {
      const F centred = value(i, count) - (count == kWidth ? mean : Isa::Load(means, count));
      return centred * centred;
    });
    const F inverse(1 / sqrtf(variance + n.epsilon));
    ForVectors(n.width, [&](size_t i, size_t count) QONNX_LAMBDA {
      const F result = Fma((value(i, count) - mean) * inverse, Isa::Load(n.gain + i, count),
                           Isa::Load(n.bias + i, count));
      if (y) Isa::Store(y + row + i, result, count);
      if (codes) quantize.Store(codes + row + i, result, i, count);
    });
  }
}

}  // namespace

template <>
NormConfig ConfigFor<NormConfig, kCompiledTarget>() {
  return {Normalize};
}

}  // namespace qonnx::cpu
