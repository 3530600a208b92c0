// What dense and depthwise convolutions keep for each output channel.
#pragma once

#include <vector>

#include "cpu/conv/buffer.h"
#include "cpu/conv/convolution.h"
#include "cpu/kernels.h"

namespace qonnx::cpu {

class Channels {
 public:
  Channels(const Layer& layer, size_t lanes)
      : bias_(DivideUp(layer.outputs, lanes) * lanes),
        scale_(bias_.size()),
        float_bias_(bias_.size()),
        y_zero_(layer.y_zero) {
    const size_t count = layer.WeightsPerChannel();
    for (size_t channel = 0; channel < layer.outputs; ++channel) {
      // Unsigned, since the sums wrap round as onnxruntime's do.
      uint32_t sum = 0;
      int least = 0, most = 0;
      for (size_t i = 0; i < count; ++i) {
        const int weight = layer.weights[channel * count + i] - layer.w_zero;
        sum += weight, least = std::min(least, weight), most = std::max(most, weight);
      }
      weights_fit_bytes_ &= least >= -128 && most <= 127;
      const uint32_t bias = layer.bias ? layer.bias[channel] : 0;
      bias_[channel] = static_cast<int32_t>(bias - sum * layer.x_zero);
      scale_[channel] = layer.scale[channel];
      if (layer.float_bias) float_bias_[channel] = layer.float_bias[channel];
    }
  }

  Requantization requantization() const {
    return {bias_.data(), scale_.data(), float_bias_.data(), y_zero_};
  }
  bool weights_fit_bytes() const { return weights_fit_bytes_; }

 private:
  std::vector<int32_t> bias_;
  std::vector<float> scale_, float_bias_;
  int32_t y_zero_;
  bool weights_fit_bytes_ = true;
};

inline int32_t PackPair(int low, int high) {
  return static_cast<int32_t>(uint32_t{uint16_t(low)} | uint32_t{uint16_t(high)} << 16);
}

inline int32_t PackQuad(const int (&w)[4]) {
  return PackPair(uint8_t(w[0]) | uint8_t(w[1]) << 8, uint8_t(w[2]) | uint8_t(w[3]) << 8);
}

}  // namespace qonnx::cpu
