// uint8 codes [..., depth] times constant int8 weights [depth, channels]. No sum saturates.
//
//   IntegerMatMul(x, weights, scale, bias, table)
//       table[rint(float(sum + bias) * scale) + y_zero]
//   IntegerMatMulToFloat(x, weights, scale, bias, float_bias)
//       float(sum + bias) * scale + float_bias
//
// They take words and have steps as the convolutions do.
#pragma once

#include <functional>
#include <memory>

#include "ops/output_stage.h"

namespace qonnx {

// A product runs as a 1x1 convolution, on an image with a row of one pixel for each row.
class ProductSpec {
 public:
  ProductSpec(const Attributes& attributes, bool gives_codes, size_t float_bias_place = 4) {
    const auto weights = attributes.Constant<int8_t>(1);
    Require(weights.shape.size() == 2 && weights.size > 0,
            "the weights must have 2 axes, and not be empty");
    layer.inputs = static_cast<size_t>(weights.shape[0]);
    layer.outputs = static_cast<size_t>(weights.shape[1]);
    layer.vertical = layer.horizontal = {1, 1, 1, 0, 0};
    layer.gives_float_pixels = true;
    const auto w_zero = static_cast<int>(attributes.Int("w_zero", -128, 127));
    layer.weights = {weights.data, w_zero, layer.outputs, layer.inputs, 1, 1, layer.outputs};
    ReadOutputStage(attributes, gives_codes, layer);
    if (!gives_codes)
      layer.stage.float_bias = PerChannel<float>(attributes, float_bias_place, layer.outputs);
  }

  // That image without its data, or none if there are no rows.
  Images Fit(const Shape& x) const {
    Require(!x.empty() && static_cast<size_t>(x.back()) == layer.InputBytes(),
            "the input's last axis does not match the weights");
    const size_t rows = std::accumulate(x.begin(), x.end() - 1, size_t{1}, std::multiplies<>());
    return {nullptr, rows > 0, {rows, 0, rows}, {1, 0, 1}};
  }

  Shape ResultShape(Shape x) const {
    x.back() = static_cast<int64_t>(layer.OutputBytes());
    return x;
  }

  ConvLayer layer{};
};

template <typename OnDevice, typename Output>
class IntegerMatMul {
  static constexpr bool kGivesCodes = std::is_same_v<Output, uint8_t>;

 public:
  using Device = OnDevice;

  explicit IntegerMatMul(const Attributes& attributes) : spec_(attributes, kGivesCodes) {
    ConvLayer& layer = spec_.layer;
    if (!kGivesCodes) layer.stage.bias = PerChannel<int32_t>(attributes, 3, layer.outputs);
    convolution_ = Device::MakeConvolution(layer);
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Images images = spec_.Fit(x.shape);
    images.data = x.data;
    Output* y = context.Output<Output>(spec_.ResultShape(x.shape));
    if (images.count) convolution_->Run(context, images, y);
  }

 private:
  ProductSpec spec_;
  std::unique_ptr<const typename Device::Convolution> convolution_;
};

}  // namespace qonnx
