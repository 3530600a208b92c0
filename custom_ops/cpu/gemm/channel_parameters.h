// An output stage as the microkernels read it: padded to whole vectors of channels, with the
// input's zero point folded into the bias, and with a table that only clamps folded into limits.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/gemm/config.h"
#include "cpu/pointwise/lookup.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {

class ChannelParameters {
 public:
  // `factors`, unless null, has one for each channel, by which its weights were divided.
  ChannelParameters(const ConvLayer& layer, size_t lanes, const int32_t* factors = nullptr)
      : bias_(layer.outputs + lanes), scale_(bias_.size()), y_zero_(layer.stage.y_zero) {
    const WeightMatrix weights = layer.weights;
    for (size_t channel = 0; channel < layer.outputs; ++channel) {
      int64_t sum = 0, size = 0;
      for (size_t k = 0; k < weights.Depth(); ++k) {
        const int weight = weights.At(channel, k);
        sum += weight, size += std::abs(weight);
        least_weight_ = std::min(least_weight_, weight);
        most_weight_ = std::max(most_weight_, weight);
      }
      largest_sum_ = std::max(largest_sum_, (size + std::abs(sum)) / 2);
      // The sums wrap round as onnxruntime's do.
      const int64_t bias = layer.stage.bias && !factors ? layer.stage.bias[channel] : 0;
      bias_[channel] = static_cast<int32_t>(static_cast<uint32_t>(bias - sum * layer.InputZero()));
      scale_[channel] = layer.stage.scale[channel];
    }
    if (factors) {
      factors_.assign(factors, factors + layer.outputs), factors_.resize(bias_.size());
      late_bias_.assign(layer.stage.bias, layer.stage.bias + layer.outputs);
      late_bias_.resize(bias_.size());
    }
    if (layer.table && OnlyClamps(layer.table)) {
      least_ = layer.table[0], most_ = layer.table[255];
    } else {
      table_ = layer.table;
    }
  }

  // The caller says where they go.
  Results ResultsOf(size_t first_channel, size_t channels, const RunTimeInput* run_time) const {
    Results results{};
    results.bias = (run_time ? run_time->bias : bias_.data()) + first_channel;
    results.scale = (run_time ? run_time->scale : scale_.data()) + first_channel;
    if (!factors_.empty()) {
      results.factors = &factors_[first_channel], results.late_bias = &late_bias_[first_channel];
    }
    results.limit = static_cast<float>(most_ - y_zero_);
    results.zero_pair = PackPair(y_zero_, y_zero_);
    results.least_quad = PackQuad({least_, least_, least_, least_});
    results.most_quad = PackQuad({most_, most_, most_, most_});
    results.channels = channels;
    return results;
  }

  // What is left to apply to the codes, or null.
  const uint8_t* table() const { return table_; }
  // These are all about the weights less their zero point.
  bool weights_fit_bytes() const { return least_weight_ >= -128 && most_weight_ <= 127; }
  int largest_weight() const { return std::max(-least_weight_, most_weight_); }
  // Of one channel's weights of one sign.
  int64_t largest_sum() const { return largest_sum_; }

 private:
  std::vector<int32_t> bias_, factors_, late_bias_;
  std::vector<float> scale_;
  int y_zero_, least_ = 0, most_ = 255, least_weight_ = 0, most_weight_ = 0;
  int64_t largest_sum_ = 0;
  const uint8_t* table_ = nullptr;
};

}  // namespace qonnx::cpu
