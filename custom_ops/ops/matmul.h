// uint8 codes [..., depth] times constant int8 weights [depth, channels]. No sum saturates.
//
//   IntegerMatMul(x, weights, scale, bias, table)
//       table[rint(float(sum + bias) * scale) + y_zero]
//   IntegerMatMulToFloat(x, weights, scale, bias, float_bias)
//       float(sum + bias) * scale + float_bias
//
// They take words and have steps as the convolutions do.
#pragma once

#include <memory>

#include "ops/output_stage.h"

namespace qonnx {

// It runs as a 1x1 convolution, on an image with a row of one pixel for each row.
template <typename OnDevice, typename Output>
class IntegerMatMul {
  static constexpr bool kGivesCodes = std::is_same_v<Output, uint8_t>;

 public:
  using Device = OnDevice;

  explicit IntegerMatMul(const Attributes& attributes)
      : layer_(ReadLayer(attributes)), convolution_(Device::MakeConvolution(layer_)) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Require(!x.shape.empty() && static_cast<size_t>(x.shape.back()) == layer_.InputBytes(),
            "the input's last axis does not match the weights");
    Shape shape = x.shape;
    shape.back() = static_cast<int64_t>(layer_.OutputBytes());
    Output* y = context.Output<Output>(shape);
    if (x.size == 0) return;
    const size_t rows = x.size / layer_.InputBytes();
    convolution_->Run(context, Images{x.data, 1, {rows, 0, rows}, {1, 0, 1}}, y);
  }

 private:
  static ConvLayer ReadLayer(const Attributes& attributes) {
    const auto weights = attributes.Constant<int8_t>(1);
    Require(weights.shape.size() == 2 && weights.size > 0,
            "the weights must have 2 axes, and not be empty");
    ConvLayer layer{};
    layer.inputs = static_cast<size_t>(weights.shape[0]);
    layer.outputs = static_cast<size_t>(weights.shape[1]);
    layer.vertical = layer.horizontal = {1, 1, 1, 0, 0};
    layer.gives_float_pixels = true;
    const auto w_zero = static_cast<int>(attributes.Int("w_zero", -128, 127));
    layer.weights = {weights.data, w_zero, layer.outputs, layer.inputs, 1, 1, layer.outputs};
    ReadOutputStage(attributes, kGivesCodes, layer);
    if (!kGivesCodes) {
      layer.stage.bias = PerChannel<int32_t>(attributes, 3, layer.outputs);
      layer.stage.float_bias = PerChannel<float>(attributes, 4, layer.outputs);
    }
    return layer;
  }

  ConvLayer layer_;
  std::unique_ptr<const typename Device::Convolution> convolution_;
};

}  // namespace qonnx
