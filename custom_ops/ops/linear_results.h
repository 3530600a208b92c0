// What the ops of ops/linear.h share: the way from a product to their results.
//
// Inputs 1 to 3 are the weights [..., channels], a bias and the quantizer's factors. The channels
// are cut into `results` outputs, of the sizes `widths`. `activation` is a cpu::Activation.
#pragma once

#include <numeric>
#include <type_traits>

#include "cpu/gemm/packed_weights.h"
#include "cpu/gemm/weight_memory.h"
#include "cpu/isa/instruction_set.h"
#include "cpu/linear/config.h"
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
  const cpu::GemmConfig gemm = cpu::SelectConfig<cpu::GemmConfig>();
  const cpu::LinearConfig config = cpu::SelectConfig<cpu::LinearConfig>();
  const size_t panel_width = gemm.panel_vectors * gemm.lanes;

  LinearResults(const Attributes& attributes)
      : widths_(ReadWidths(attributes)),
        channels_(static_cast<size_t>(attributes.Constant<uint8_t>(1).shape[1])),
        panels_(widths_, gemm),
        bias_(PerChannel<float>(attributes, 2)),
        activation_(static_cast<cpu::Activation>(attributes.Int("activation", 0, 3))) {
    if (kResult != cpu::Result::kCodes) return;
    quantizer_ = ReadQuantizer(attributes, ConstantOfSize<float>(attributes, 3, channels_));
  }

  const cpu::Panels& panels() const { return panels_; }
  size_t channels() const { return channels_; }

  // From [rows, channels] to [panels, rows, a whole panel].
  template <typename T>
  std::shared_ptr<T[]> Padded(const T* values, size_t rows = 1) const {
    const auto padded = cpu::AllocateWeights<T>({panels_.size(), rows, panel_width});
    T* to = padded.get();
    for (const cpu::Panel& panel : panels_) {
      for (size_t row = 0; row < rows; ++row, to += panel_width) {
        std::fill(std::copy_n(values + row * channels_ + panel.first_channel, panel.channels, to),
                  to + panel_width, T{});
      }
    }
    return padded;
  }

  template <typename T>
  std::shared_ptr<T[]> PerChannel(const Attributes& attributes, size_t index,
                                  size_t rows = 1) const {
    return Padded(ConstantOfSize<T>(attributes, index, rows * channels_), rows);
  }

  // Input 1 as unsigned bytes, with a quad for each four rows of each channel.
  cpu::PackedWeights PlainCodes(const Attributes& attributes, size_t rows) const {
    cpu::GemmConfig plain = gemm;
    plain.quads_together = 1, plain.flips_codes = false;
    const uint8_t* codes = ConstantOfSize<uint8_t>(attributes, 1, rows * channels_);
    return {plain, panels_, codes, rows, channels_};
  }

  // Calls multiply(first_row, panel, its place in padded arrays, epilogue) for each block.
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
    // Neighbouring tasks have the same rows, which stay in the second cache while the weights pass.
    constexpr size_t kLeastTask = 64 << 10, kWholeTiles = 2 * cpu::kNarrowRows;
    const size_t most_rows = std::clamp<size_t>((800 << 10) / row_bytes, 48, 288);
    const size_t blocks = cpu::DivideUp(rows, most_rows), count = panels_.size();
    const size_t block = cpu::DivideUp(cpu::DivideUp(rows, blocks), kWholeTiles) * kWholeTiles;
    const size_t run = cpu::DivideUp(kLeastTask, std::min(block, rows) * row_bytes * panel_width);
    context.ForBlocks(cpu::DivideUp(rows, block) * count, run, [&](size_t begin, size_t end) {
      for (size_t task = begin; task < end; ++task) {
        const cpu::Panel& panel = panels_[task % count];
        const size_t first = task / count * block, padded = task % count * panel_width;
        const auto stride = static_cast<size_t>(widths_[panel.result]);
        const size_t at = first * stride + panel.place;
        RowQuantizer quantizer = quantizer_;
        if (quantizer.factors) quantizer.factors += panel.first_channel;
        multiply(
            first, panel, padded,
            cpu::Epilogue{&bias_[padded], activation_, residual ? residual->data + at : nullptr,
                          kResult, quantizer, results[panel.result] + at,
                          std::min(block, rows - first), panel.channels, stride});
      }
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
  cpu::Panels panels_;
  std::shared_ptr<float[]> bias_;
  cpu::Activation activation_;
  RowQuantizer quantizer_{};
};

}  // namespace qonnx
