// One row of a depthwise convolution of floats.
#pragma once

#include "cpu/conv/config.h"
#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

// So many vectors of channels of one pixel. The last has `count` lanes.
template <size_t kVectors>
QONNX_INLINE void FloatTile(const FloatDepthwiseRow& row, Taps taps, size_t channel, size_t count,
                            float* y) {
  const auto lanes = [&](size_t v) QONNX_LAMBDA { return v + 1 == kVectors ? count : kWidth; };
  F sums[kVectors];
  QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[v] = F(0.0f);
  for (size_t line = 0; line < row.lines; ++line) {
    const float* x = row.x + line * row.line_step + taps.input * row.channels + channel;
    const float* w = row.weights + (line * row.window.kernel + taps.first) * row.channels + channel;
    for (size_t tap = 0; tap < taps.count; ++tap) {
      const float *pixel = x + tap * row.window.dilation * row.channels,
                  *weights = w + tap * row.channels;
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        sums[v] = Fma(Isa::Load(pixel + v * kWidth, lanes(v)),
                      Isa::Load(weights + v * kWidth, lanes(v)), sums[v]);
      }
    }
  }
  QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
    const size_t at = channel + v * kWidth;
    Isa::Store(y + at, sums[v] + Isa::Load(row.bias + at, lanes(v)), lanes(v));
  }
}

void FloatDepthwise(const FloatDepthwiseRow& given) {
  // Enough sums to hide the latency.
  constexpr size_t kVectors = 6;
  const FloatDepthwiseRow row = given;
  for (size_t column = 0; column < row.columns.output; ++column) {
    const Taps taps = TapsInside(row.window, row.columns, column);
    float* const y = row.y + column * row.channels;
    size_t channel = 0;
    for (; channel + kVectors * kWidth <= row.channels; channel += kVectors * kWidth) {
      FloatTile<kVectors>(row, taps, channel, kWidth, y);
    }
    ForVectors(row.channels - channel, [&](size_t first, size_t count) QONNX_LAMBDA {
      FloatTile<1>(row, taps, channel + first, count, y);
    });
  }
}

}  // namespace
}  // namespace qonnx::cpu
