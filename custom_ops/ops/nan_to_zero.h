// NanToZero(x): x, with 0 in the place of each NaN.
#pragma once

#include "cpu/device.h"

namespace qonnx {

class NanToZero {
 public:
  using Device = cpu::Device;

  explicit NanToZero(const Attributes&) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    float* y = context.Output<float>(x.shape);
    if (x.size == 0) return;
    context.ForBlocks(x.size, 64 << 10, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) y[i] = x.data[i] == x.data[i] ? x.data[i] : 0.0f;
    });
  }
};

}  // namespace qonnx
