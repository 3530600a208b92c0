// A layer's weights as the GEMM reads them: panels of GemmJob::kChannels columns.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/gemm.h"

namespace qonnx::cuda {

// A panel reads only the input channels of the groups that it touches, and has zeros for those of
// its other groups. A layer on words has two columns for each output, with zeros for the other
// byte.
class Panels {
  static constexpr size_t kChannels = GemmJob::kChannels, kDepth = GemmJob::kDepth;

 public:
  explicit Panels(const ConvLayer& layer)
      : layer_(layer),
        columns_(layer.outputs << layer.takes_words),
        group_inputs_(layer.weights.inputs << layer.takes_words),
        group_columns_(columns_ / (layer.inputs / layer.weights.inputs)) {
    for (size_t first = 0; first < columns_; first += kChannels) {
      const size_t last = std::min(first + kChannels, columns_) - 1;
      first_inputs_.push_back(CheckedIndex(FirstInput(first)));
      inputs_ = std::max(inputs_, FirstInput(last) + group_inputs_ - FirstInput(first));
    }
    for (uint32_t& first : first_inputs_) {
      first = std::min(first, CheckedIndex(layer.InputBytes() - inputs_));
      offset_bits_ |= first;
    }
    CheckedIndex(depth()), CheckedIndex(columns_);
  }

  size_t columns() const { return columns_; }
  bool has_groups() const { return group_columns_ < columns_; }
  // How many channels of bytes each panel reads, and the first of them.
  size_t inputs() const { return inputs_; }
  const std::vector<uint32_t>& first_inputs() const { return first_inputs_; }
  size_t depth() const { return inputs_ * layer_.weights.taps; }
  // Its lowest set bit is what all of a panel's reads within an image are aligned to.
  size_t offset_bits() const { return offset_bits_ | inputs_ | layer_.InputBytes(); }

  // As GemmJob::weights has them. Weights that pass int8 are spread over the `passes`.
  std::vector<int8_t> Pack(size_t passes) const {
    const WeightMatrix& weights = layer_.weights;
    const size_t pass_size = DivideUp(depth(), kDepth) * kChannels * kDepth;
    const bool words = layer_.takes_words;
    std::vector<int8_t> packed(first_inputs_.size() * passes * pass_size);
    for (size_t column = 0; column < columns_; ++column) {
      const size_t panel = column / kChannels;
      int8_t* row = &packed[panel * passes * pass_size + column % kChannels * kDepth];
      const size_t first = FirstInput(column) - first_inputs_[panel] + (column & words);
      for (size_t tap = 0; tap < weights.taps; ++tap) {
        for (size_t input = 0; input < weights.inputs; ++input) {
          const size_t k = tap * inputs_ + first + (input << words);
          int rest = weights.At(column >> words, input * weights.taps + tap);
          int8_t* to = row + k / kDepth * kChannels * kDepth + k % kDepth;
          for (size_t pass = 0; pass < passes; ++pass) {
            rest -= to[pass * pass_size] = static_cast<int8_t>(std::clamp(rest, -128, 127));
          }
        }
      }
    }
    return packed;
  }

 private:
  size_t FirstInput(size_t column) const { return column / group_columns_ * group_inputs_; }

  const ConvLayer layer_;
  size_t columns_, group_inputs_, group_columns_, inputs_ = 0, offset_bits_ = 0;
  std::vector<uint32_t> first_inputs_;
};

}  // namespace qonnx::cuda
