// A layer whose input has another grid at each run.
#pragma once

#include "cpu/conv/chain.h"

namespace qonnx::cpu {

class DynamicConvolution {
 public:
  explicit DynamicConvolution(const ConvLayer& layer)
      : convolution_(layer), weight_sums_(layer.outputs) {
    for (size_t c = 0; c < layer.outputs; ++c) {
      for (size_t k = 0; k < layer.weights.Depth(); ++k) weight_sums_[c] += layer.weights.At(c, k);
    }
  }

  void Run(const Context& context, Images images, float* y, const RunTimeGrid& grid) const {
    std::vector<int32_t> bias(weight_sums_.size() + RunTimeInput::kPadding);
    std::vector<float> scale(bias.size());
    for (size_t c = 0; c < weight_sums_.size(); ++c) {
      bias[c] = static_cast<int32_t>(0 - weight_sums_[c] * *grid.zero);
      scale[c] = grid.Scale(c);
    }
    const RunTimeInput input{*grid.zero, bias.data(), scale.data()};
    images.run_time = &input;
    convolution_.Run(context, images, y);
  }

 private:
  const Convolution convolution_;
  // Unsigned, since the sums wrap round as onnxruntime's do.
  std::vector<uint32_t> weight_sums_;
};

}  // namespace qonnx::cpu
