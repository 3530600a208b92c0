// Layers whose zero point and scale, which is one number or one for each channel, may change from
// run to run. Both give float(sum) * scale + bias.
//
//   DynamicConv(x, weights, bias, x_zero, scale)
//       With the attributes of IntegerConv, and the channels first, or last if `gives_pixels`
//   DynamicMatMul(x, weights, bias, x_zero, scale)
//       With those of IntegerMatMul
#pragma once

#include "ops/convolution.h"
#include "ops/matmul.h"

namespace qonnx {

template <typename OnDevice, typename Spec>
class DynamicLayer {
  static constexpr bool kIsProduct = std::is_same_v<Spec, ProductSpec>;

 public:
  using Device = OnDevice;

  explicit DynamicLayer(const Attributes& attributes)
      : spec_(ReadSpec(attributes)), convolution_(spec_.layer) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0), zero = context.Input<uint8_t>(3);
    const auto scale = context.Input<float>(4);
    Require(zero.size == 1 && (scale.size == 1 || scale.size == spec_.layer.outputs),
            "there must be one zero point, and one scale or one for each channel");
    Images images = spec_.Fit(x.shape);
    images.data = x.data;
    float* y;
    if constexpr (kIsProduct) {
      y = context.Output<float>(spec_.ResultShape(x.shape));
    } else {
      y = context.Output<float>(spec_.ResultShape(images));
    }
    const RunTimeGrid grid{zero.data, scale.data, scale.size > 1};
    if (images.count) convolution_.Run(context, images, y, grid);
  }

 private:
  // Input 2 stands in for the constant scale too.
  static Spec ReadSpec(const Attributes& attributes) {
    Require(!attributes.Flag("takes_words"), "the codes must be bytes");
    if constexpr (kIsProduct) {
      return ProductSpec(attributes, false, 2);
    } else {
      ConvSpec spec(attributes, false, attributes.Flag("gives_pixels"), 2);
      if (Device::kIsHost) spec.PreferColumn();
      return spec;
    }
  }

  const Spec spec_;
  const typename Device::DynamicConvolution convolution_;
};

}  // namespace qonnx
