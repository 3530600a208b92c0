// QuantizeCodes(x, table): table[round(x / scale) + zero], from floats to uint8. NaN gives code 0,
// as in onnxruntime on the CPU. Its CUDA provider gives the zero point.
#pragma once

#include "ops/table.h"

namespace qonnx {

template <typename OnDevice>
class QuantizeCodes {
 public:
  using Device = OnDevice;

  explicit QuantizeCodes(const Attributes& attributes)
      : scale_(attributes.Float("scale")),
        zero_(static_cast<int32_t>(attributes.Int("zero", 0, 255))) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    const uint8_t* table = Entries(context.Input<uint8_t>(1));
    uint8_t* y = context.Output<uint8_t>(x.shape);
    if (x.size) device_.Run(context, QuantizeJob{x.data, y, x.size, scale_, zero_, table});
  }

 private:
  Device device_;
  float scale_;
  int32_t zero_;
};

}  // namespace qonnx
