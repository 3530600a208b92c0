// DynamicConv(x, weights, bias, x_zero, scale): float(sum) * scale + bias, with the channels
// first, or last if `gives_pixels`. It has the attributes of IntegerConv, but the zero point and
// the scale, which is one number or one for each channel, may change from run to run.
#pragma once

#include "cpu/device.h"
#include "ops/convolution.h"

namespace qonnx {

class DynamicConv {
 public:
  using Device = cpu::Device;

  // Input 2 stands in for the constant scale too.
  explicit DynamicConv(const Attributes& attributes)
      : spec_(attributes, false, attributes.Flag("gives_pixels"), 2) {
    spec_.PreferColumn();
    convolution_ = Device::MakeConvolution(spec_.layer);
    Require(!spec_.layer.takes_words, "the codes must be bytes");
    const WeightMatrix& weights = spec_.layer.weights;
    weight_sums_.resize(weights.outputs);
    for (size_t c = 0; c < weights.outputs; ++c) {
      for (size_t k = 0; k < weights.Depth(); ++k) weight_sums_[c] += weights.At(c, k);
    }
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0), zero = context.Input<uint8_t>(3);
    const auto given = context.Input<float>(4);
    const size_t channels = weight_sums_.size();
    Require(zero.size == 1 && (given.size == 1 || given.size == channels),
            "there must be one zero point, and one scale or one for each channel");
    Images images = spec_.Fit(x.shape);
    float* y = context.Output<float>(spec_.ResultShape(images));
    std::vector<int32_t> bias(channels + RunTimeInput::kPadding);
    std::vector<float> scale(bias.size());
    for (size_t c = 0; c < channels; ++c) {
      bias[c] = static_cast<int32_t>(0 - weight_sums_[c] * *zero.data);
      scale[c] = given.data[given.size == 1 ? 0 : c];
    }
    const RunTimeInput input{*zero.data, bias.data(), scale.data()};
    images.data = x.data, images.run_time = &input;
    if (images.count) convolution_->Run(context, images, y);
  }

 private:
  ConvSpec spec_;
  std::unique_ptr<const cpu::Convolution> convolution_;
  // Unsigned, since the sums wrap round as onnxruntime's do.
  std::vector<uint32_t> weight_sums_;
};

}  // namespace qonnx
