// ScaledCodes(x, factors, table): table[round(x * factors / step) + zero], from floats to uint8,
// with one factor for each place of the last axis.
#pragma once

#include "cpu/device.h"
#include "ops/table.h"

namespace qonnx {

class ScaledCodes {
 public:
  using Device = cpu::Device;

  explicit ScaledCodes(const Attributes& attributes)
      : step_(attributes.Float("step")),
        zero_(static_cast<int32_t>(attributes.Int("zero", 0, 255))) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0), factors = context.Input<float>(1);
    const cpu::Lookup lookup(kernels_, Entries(context.Input<uint8_t>(2)));
    const size_t width = factors.size;
    Require(!x.shape.empty() && static_cast<size_t>(x.shape.back()) == width,
            "there must be one factor for each place of the last axis");
    uint8_t* y = context.Output<uint8_t>(x.shape);
    if (x.size == 0) return;
    constexpr size_t kTaskSize = 16 << 10;
    context.ForBlocks(x.size, (kTaskSize / width + 1) * width, [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; row += width) {
        kernels_.scaled_codes(x.data + row, factors.data, y + row, width, step_, zero_);
      }
      lookup(y + begin, y + begin, end - begin);
    });
  }

 private:
  cpu::PointwiseKernels kernels_;
  float step_;
  int32_t zero_;
};

}  // namespace qonnx
