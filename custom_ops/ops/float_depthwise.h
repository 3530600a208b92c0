// FloatDepthwise(x, weights, bias): a depthwise convolution of floats, with the channels last. The
// weights are [rows, columns, channels]. Each sum takes its taps in order, by fused multiply-adds
// from 0, and then the bias. On the CPU only.
#pragma once

#include "cpu/conv/config.h"
#include "cpu/device.h"
#include "ops/windows.h"

namespace qonnx {

class FloatDepthwise {
 public:
  using Device = cpu::Device;

  explicit FloatDepthwise(const Attributes& attributes)
      : weights_(attributes.Constant<float>(1)),
        bias_(attributes.Constant<float>(2)),
        windows_(attributes, KernelShape(weights_, bias_)) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    Require(x.shape.size() == 4 && x.shape[3] == weights_.shape[2],
            "the input must have 4 axes, and the weights' channels last");
    const Window &down = windows_.vertical, &across = windows_.horizontal;
    const Extent rows = windows_.Fit(down, x.shape[1]), columns = windows_.Fit(across, x.shape[2]);
    float* y = context.Output<float>(
        {x.shape[0], int64_t(rows.output), int64_t(columns.output), x.shape[3]});
    const size_t channels = bias_.size, line = columns.input * channels;
    if (x.size == 0) return;
    context.ForEach(x.shape[0] * rows.output, [&](size_t row) {
      const cpu::Taps lines = cpu::TapsInside(down, rows, row % rows.output);
      const float* image = x.data + row / rows.output * rows.input * line;
      config_.float_depthwise({image + lines.input * line,
                               weights_.data + lines.first * across.kernel * channels, bias_.data,
                               y + row * columns.output * channels, channels, lines.count,
                               down.dilation * line, across, columns});
    });
  }

 private:
  static Shape KernelShape(const Tensor<float>& weights, const Tensor<float>& bias) {
    Require(weights.shape.size() == 3 && weights.size > 0 && size_t(weights.shape[2]) == bias.size,
            "the weights must have 3 axes, and a bias for each channel of the last");
    return {weights.shape[0], weights.shape[1]};
  }

  const Tensor<float> weights_, bias_;
  const Windows windows_;
  const cpu::ConvConfig config_ = cpu::SelectConfig<cpu::ConvConfig>();
};

}  // namespace qonnx
