// What the ops of ops/linear.h share: the way from a product to their results.
//
// Inputs 1 to 3 are the weights [..., channels], a bias and the quantizer's factors. The channels
// are cut into `results` outputs, of the sizes `widths`. `activation` is a cpu::Activation.
#pragma once

#include <numeric>
#include <type_traits>

#include "cpu/linear/panels.h"
#include "ops/linear_inputs.h"
#include "ops/row_quantizer.h"

namespace qonnx {

template <typename Output>
class LinearResults {
  static constexpr size_t kMostResults = 8;
  static constexpr cpu::Result kResult = std::is_same_v<Output, float>     ? cpu::Result::kFloats
                                         : std::is_same_v<Output, uint8_t> ? cpu::Result::kCodes
                                                                           : cpu::Result::kSums;

 public:
  LinearResults(const Attributes& attributes)
      : widths_(ReadWidths(attributes)),
        channels_(static_cast<size_t>(attributes.Constant<uint8_t>(1).shape[1])),
        panels_(widths_),
        bias_(PerChannel<float>(attributes, 2)),
        activation_(static_cast<cpu::Activation>(attributes.Int("activation", 0, 3))) {
    if (kResult != cpu::Result::kCodes) return;
    quantizer_ = ReadQuantizer(attributes, ConstantOfSize<float>(attributes, 3, channels_));
  }

  const cpu::ResultPanels& panels() const { return panels_; }
  size_t channels() const { return channels_; }

  template <typename T>
  std::shared_ptr<const T> PerChannel(const Attributes& attributes, size_t index,
                                      size_t rows = 1) const {
    return panels_.Padded(ConstantOfSize<T>(attributes, index, rows * channels_), rows);
  }

  // Calls multiply(first_row, panel, epilogue) for each block.
  template <typename T, typename Multiply>
  void Compute(const Context& context, const LinearInputs<T>& inputs, size_t row_bytes,
               Multiply multiply) const {
    const size_t rows = inputs.rows;
    const auto& residual = inputs.residual;
    Shape shape = inputs.x.shape;
    Require(context.OutputCount() == widths_.size(), "there must be an output for each width");
    Output* results[kMostResults];
    for (size_t i = 0; i < widths_.size(); ++i) {
      shape.back() = widths_[i];
      results[i] = context.Output<Output>(shape, i);
      Require(results[i] || rows == 0, "an output is missing");
    }
    Require(!residual || widths_.size() == 1, "a residual needs a single result");
    if (rows == 0) return;
    panels_.ForEach(
        context, rows, row_bytes, [&](size_t first, size_t count, const cpu::ResultPanel& p) {
          const auto stride = static_cast<size_t>(widths_[p.result]);
          const size_t at = first * stride + p.place;
          RowQuantizer quantizer = quantizer_;
          if (quantizer.factors) quantizer.factors += p.first_channel;
          multiply(first, p.index,
                   cpu::Epilogue{bias_.get() + p.index * panels_.config.panel, activation_,
                                 residual ? residual->data + at : nullptr, kResult, quantizer,
                                 results[p.result] + at, count, p.channels, stride});
        });
  }

 private:
  static Shape ReadWidths(const Attributes& attributes) {
    const auto weights = attributes.Constant<uint8_t>(1);
    Require(weights.shape.size() == 2 && weights.size > 0,
            "the weights must have 2 axes, and not be empty");
    const int64_t count = attributes.Int("results", 1, kMostResults), total = weights.shape[1];
    const Shape widths = attributes.Ints("widths", static_cast<size_t>(count), 1, total);
    Require(std::accumulate(widths.begin(), widths.end(), int64_t{0}) == total,
            "the widths must add up to the channels");
    return widths;
  }

  Shape widths_;
  size_t channels_;
  cpu::ResultPanels panels_;
  std::shared_ptr<const float> bias_;
  cpu::Activation activation_;
  RowQuantizer quantizer_{};
};

}  // namespace qonnx
