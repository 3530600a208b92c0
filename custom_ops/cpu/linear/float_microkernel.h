// Rows of floats times a panel of floats.
#pragma once

#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

struct FloatProduct {
  const float* x;
  size_t x_stride, rows, depth;
  // kPanel for each step of the depth.
  const float* panel;
  // It is written up to a whole vector.
  size_t channels;
  float* y;
  size_t y_stride;
  // Whether the finished sums are added to `y`.
  bool adds;
};

template <size_t kRows, size_t kVectors>
__attribute__((noinline)) void FloatTile(const FloatProduct& product, size_t first) {
  const FloatProduct p = product;
  F sums[kRows][kVectors];
  QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = F(0.0f);
  }
  const float *x = p.x + first * p.x_stride, *end = x + p.depth, *panel = p.panel;
  do {
    F w[kVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) w[v] =
        Isa::Load(panel + v * kWidth, kWidth);
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const F value(x[r * p.x_stride]);
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] =
          Fma(value, w[v], sums[r][v]);
    }
    panel += kPanel;
  } while (++x != end);
  QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      float* y = p.y + (first + r) * p.y_stride + v * kWidth;
      Isa::Store(y, p.adds ? sums[r][v] + Isa::Load(y, kWidth) : sums[r][v], kWidth);
    }
  }
}

// The depth is not 0.
inline void MultiplyFloats(const FloatProduct& product) {
  WithConstant<kPanelVectors>((product.channels + kWidth - 1) / kWidth, [&](auto vectors) {
    ForTiles<(kWidth > 4 ? 6 : 4)>(product.rows, [&](size_t first, auto rows) {
      FloatTile<decltype(rows)::value, decltype(vectors)::value>(product, first);
    });
  });
}

}  // namespace
}  // namespace qonnx::cpu
