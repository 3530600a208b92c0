// Weights of few bits are often stored spread over a byte's range. Divided by each channel's common
// factor they are small again, which allows quicker sums.
#pragma once

#include <numeric>
#include <vector>

#include "jobs/convolution.h"

namespace qonnx::cpu {

class ReducedWeights {
 public:
  explicit ReducedWeights(const ConvLayer& given) : layer_(given) {
    if (!given.table || !FindFactors(given.weights)) return;
    const WeightMatrix& from = given.weights;
    const size_t depth = from.Depth();
    weights_.resize(from.outputs * depth);
    for (size_t channel = 0; channel < from.outputs; ++channel) {
      const auto factor = static_cast<float>(factors_[channel]);  // Floats divide in vectors.
      for (size_t k = 0; k < depth; ++k) {
        weights_[channel * depth + k] = static_cast<int8_t>(from.At(channel, k) / factor);
      }
    }
    layer_.weights = {weights_.data(), 0, from.outputs, from.inputs, from.taps, depth, 1};
  }
  ReducedWeights(const ReducedWeights&) = delete;

  const ConvLayer& layer() const { return layer_; }
  // One for each channel, or null if the layer is as it was given.
  const int32_t* factors() const { return weights_.empty() ? nullptr : factors_.data(); }

 private:
  // Whether they make all weights small, and some smaller.
  bool FindFactors(const WeightMatrix& weights) {
    constexpr int kSmall = 32;
    bool gains = false;
    for (size_t channel = 0; channel < weights.outputs; ++channel) {
      bool occurs[256] = {};
      for (size_t k = 0; k < weights.Depth(); ++k) occurs[std::abs(weights.At(channel, k))] = true;
      int factor = 0, largest = 0;
      for (int size = 1; size < 256; ++size) {
        if (occurs[size]) factor = std::gcd(factor, size), largest = size;
      }
      if (largest > kSmall * factor) return false;
      factors_.push_back(std::max(factor, 1));
      gains |= factor > 1;
    }
    return gains;
  }

  ConvLayer layer_;
  std::vector<int8_t> weights_;
  std::vector<int32_t> factors_;
};

}  // namespace qonnx::cpu
