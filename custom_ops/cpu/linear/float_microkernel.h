// Rows of floats times a panel of floats.
#pragma once

#include "cpu/isa/narrow_loads.h"

namespace qonnx::cpu {
namespace {

// The panel may be stored in a narrower type.
template <typename T>
struct FloatProduct {
  const float* x;
  size_t x_stride, rows, depth;
  const T* panel;
  // It is written up to a whole vector.
  size_t channels;
  float* y;
  size_t y_stride;
  // Whether the finished sums are added to `y`.
  bool adds;
  // From one step of the depth to the next.
  size_t panel_stride = kPanel;
  // Unless it is 0, the next panel lies so many bytes later, and is not in the cache.
  size_t ahead = 0;
};

template <size_t kRows, size_t kVectors, bool kFetches, typename T>
__attribute__((noinline)) void FloatTile(const FloatProduct<T>& product, size_t first) {
  const FloatProduct<T> p = product;
  F sums[kRows][kVectors];
  QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = F(0.0f);
  }
  const float *x = p.x + first * p.x_stride, *end = x + p.depth;
  const T* panel = p.panel;
  do {
    F w[kVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) w[v] = LoadFloats(panel + v * kWidth);
    QONNX_UNROLLED for (size_t line = 0; kFetches && line < kVectors * kWidth * sizeof(T);
                        line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(panel) + p.ahead + line, 0, 2);
    }
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const F value(x[r * p.x_stride]);
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] =
          Fma(value, w[v], sums[r][v]);
    }
    panel += p.panel_stride;
  } while (++x != end);
  QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      float* y = p.y + (first + r) * p.y_stride + v * kWidth;
      Isa::Store(y, p.adds ? sums[r][v] + Isa::Load(y, kWidth) : sums[r][v], kWidth);
    }
  }
}

// The depth is not 0.
template <typename T = float>
void MultiplyFloats(const FloatProduct<T>& product) {
  WithConstant<kPanelVectors>((product.channels + kWidth - 1) / kWidth, [&](auto vectors) {
    constexpr size_t kVectors = decltype(vectors)::value, kMost = kWidth > 4 ? 6 : 4;
    for (size_t first = 0; first < product.rows; first += kMost) {
      WithConstant<kMost>(Least(kMost, product.rows - first), [&](auto rows) {
        constexpr size_t kRows = decltype(rows)::value;
        (product.ahead && !first ? FloatTile<kRows, kVectors, true, T>
                                 : FloatTile<kRows, kVectors, false, T>)(product, first);
      });
    }
  });
}

}  // namespace
}  // namespace qonnx::cpu
