// Rotary(x, cos, sin): x * cos + concat(-second half of x, first half of x) * sin, along the last
// axis. The three broadcast, and each step rounds as its own node would.
#pragma once

#include "cpu/device.h"
#include "ops/broadcast.h"

namespace qonnx {

class Rotary {
 public:
  using Device = cpu::Device;

  explicit Rotary(const Attributes&) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    const auto cos = context.Input<float>(1), sin = context.Input<float>(2);
    const int64_t width = ExtentOf(x.shape, 0), half = width / 2;
    Require(width > 0 && width % 2 == 0, "the last axis must have an even size");
    const Shape shape = BroadcastShape(x.shape, BroadcastShape(cos.shape, sin.shape));
    float* const result = context.Output<float>(shape);
    size_t rows = 1;
    for (size_t axis = 1; axis < shape.size(); ++axis) rows *= ExtentOf(shape, axis);
    const int64_t c_step = ExtentOf(cos.shape, 0) > 1, s_step = ExtentOf(sin.shape, 0) > 1;
    if (rows == 0) return;
    context.ForBlocks(rows, kTaskSize / width + 1, [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; ++row) {
        const float *a = Row(x, shape, row), *c = Row(cos, shape, row), *s = Row(sin, shape, row);
        float* y = result + row * width;
        for (int64_t i = 0; i < half; ++i)
          y[i] = a[i] * c[i * c_step] - a[i + half] * s[i * s_step];
        for (int64_t i = half; i < width; ++i)
          y[i] = a[i] * c[i * c_step] + a[i - half] * s[i * s_step];
      }
    });
  }

 private:
  static constexpr size_t kTaskSize = 16 << 10;

  static const float* Row(const Tensor<float>& tensor, const Shape& shape, size_t row) {
    size_t at = 0, stride = ExtentOf(tensor.shape, 0);
    for (size_t axis = 1; axis < tensor.shape.size() && row > 0; ++axis) {
      const size_t own = ExtentOf(tensor.shape, axis), extent = ExtentOf(shape, axis);
      if (own > 1) at += row % extent * stride;
      if (extent > 1) row /= extent;
      stride *= own;
    }
    return tensor.data + at;
  }
};

}  // namespace qonnx
