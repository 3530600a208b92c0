// Dense convolution with weights of one or two bits on codes of two, by the GEMM's lookup tile.
#pragma once

#include "cpu/conv/dense_layer.h"

namespace qonnx::cpu {

class LowBit {
 public:
  static constexpr int kLargestCode = 3;

  // Null unless the layer's weights have at most four levels, up to a factor for each channel.
  static std::unique_ptr<const LowBit> For(const DenseLayer& layer, size_t taps_per_run);

  // For all channels of one pixel, in the units of GemmConfig::step_cost.
  float Cost(int largest_code) const;
  void Run(const Band& band, const GemmRows& windows, int largest_code) const;

 private:
  // The tables hold the products with each code less this, so that their sums stay small.
  static constexpr int kMiddleCode = 1;

  LowBit(const DenseLayer& layer, size_t taps_per_run, std::vector<int32_t> factors,
         std::vector<int> levels);
  // The groups of channels that it computes at once, which are wider than panels.
  size_t parts() const { return DivideUp(layer_.outputs, part_width_); }
  // How many steps of a run are summed in one byte.
  size_t RoundSteps(int largest_code) const;
  size_t Rounds(int largest_code) const;
  std::vector<uint8_t> Pack() const;

  const DenseLayer& layer_;
  // For each channel: weight = factor * level, and kMiddleCode times the sum of its levels.
  std::vector<int32_t> factors_, offsets_;
  const std::vector<int> levels_;
  // The bits of a weight, and the inputs of a step.
  const size_t bits_, per_step_, part_width_, runs_, run_steps_;
  std::vector<int8_t> tables_;
  Lazy<std::vector<uint8_t>> weights_;
};

}  // namespace qonnx::cpu
