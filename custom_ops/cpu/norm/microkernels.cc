#include "cpu/isa/transpose.h"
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

// Welford's method, with a row in each lane. Lanes past `rows` repeat the last row.
void RunningMoments(const float* x, size_t rows, size_t width, float* means, float* squares) {
  constexpr size_t kLanes = kWidth > 4 ? kWidth : 4;
  const float* from[kLanes];
  for (size_t lane = 0; lane < kLanes; ++lane) from[lane] = x + Least(lane, rows - 1) * width;
  F mean(0.0f), square(0.0f);
  // The next columns are transposed while these wait for their divisions.
  alignas(64) float columns[2][4 * kLanes];
  const auto transpose = [&](size_t first) QONNX_LAMBDA {
    for (size_t lane = 0; lane < kLanes; lane += 4) {
      TransposeFour(from + lane, first, Least(4, width - first), columns[first / 4 % 2] + lane,
                    kLanes);
    }
  };
  transpose(0);
  for (size_t first = 0; first < width; first += 4) {
    if (first + 4 < width) transpose(first + 4);
    for (size_t i = first; i < Least(first + 4, width); ++i) {
      const F value = Whole<F>(columns[first / 4 % 2] + i % 4 * kLanes), change = value - mean;
      mean = mean + change / F(static_cast<float>(static_cast<int64_t>(i + 1)));
      square = square + change * (value - mean);
    }
  }
  StoreWhole(means, mean);
  StoreWhole(squares, square);
}

void NormalizeInOrder(const Normalization& normalization, const float* x, size_t rows, float* y,
                      uint8_t* codes) {
  const Normalization n = normalization;  // A local copy cannot alias the results.
  const Quantize quantize(n.quantizer);
  float means[kWidth], squares[kWidth];
  for (size_t r = 0, row = 0; r < rows; ++r, row += n.width) {
    if (r % kWidth == 0) RunningMoments(x + row, rows - r, n.width, means, squares);
    const F mean(means[r % kWidth]);
    const F deviation(sqrtf(squares[r % kWidth] / static_cast<float>(n.width) + n.epsilon));
    ForVectors(n.width, [&](size_t i, size_t count) QONNX_LAMBDA {
      const F normal = (Isa::Load(x + row + i, count) - mean) / deviation;
      const F result = normal * Isa::Load(n.gain + i, count) + Isa::Load(n.bias + i, count);
      if (y) Isa::Store(y + row + i, result, count);
      if (codes) quantize.Store(codes + row + i, result, i, count);
    });
  }
}

}  // namespace

template <>
NormConfig ConfigFor<NormConfig, kCompiledTarget>() {
  return {Normalize, NormalizeInOrder};
}

}  // namespace qonnx::cpu
