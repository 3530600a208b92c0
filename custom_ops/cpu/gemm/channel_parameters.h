// An output stage as the microkernels read it: padded to whole vectors of channels, and with the
// input's zero point folded into the bias.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/gemm/config.h"
#include "jobs/matrix.h"

namespace qonnx::cpu {

class ChannelParameters {
 public:
  ChannelParameters(const WeightMatrix& weights, const OutputStage& stage, size_t lanes)
      : bias_(DivideUp(weights.outputs, lanes) * lanes),
        scale_(bias_.size()),
        float_bias_(bias_.size()),
        y_zero_(stage.y_zero) {
    const size_t depth = weights.Depth();
    for (size_t channel = 0; channel < weights.outputs; ++channel) {
      // Unsigned, since the sums wrap round as onnxruntime's do.
      uint32_t sum = 0;
      int least = 0, most = 0;
      for (size_t k = 0; k < depth; ++k) {
        const int weight = weights.At(channel, k);
        sum += weight, least = std::min(least, weight), most = std::max(most, weight);
      }
      weights_fit_bytes_ &= least >= -128 && most <= 127;
      const uint32_t bias = stage.bias ? stage.bias[channel] : 0;
      bias_[channel] = static_cast<int32_t>(bias - sum * stage.x_zero);
      scale_[channel] = stage.scale[channel];
      if (stage.float_bias) float_bias_[channel] = stage.float_bias[channel];
    }
  }

  Requantization requantization() const {
    return {bias_.data(), scale_.data(), float_bias_.data(), y_zero_};
  }
  // Less their zero point, as kQuads needs them.
  bool weights_fit_bytes() const { return weights_fit_bytes_; }

 private:
  std::vector<int32_t> bias_;
  std::vector<float> scale_, float_bias_;
  int32_t y_zero_;
  bool weights_fit_bytes_ = true;
};

}  // namespace qonnx::cpu
