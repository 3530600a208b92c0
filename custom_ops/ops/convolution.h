// Convolutions of uint8 codes over one or two axes, dense or depthwise. No sum saturates.
//
//   IntegerConv(x, weights, scale, bias, table)
//       table[rint(float(sum + bias) * scale) + y_zero], with the channels last
//   IntegerConvToFloat(x, weights, scale, bias)
//       float(sum) * scale + bias, with the channels first; dense only
//
// The weights are int8, laid out as for ONNX's Conv, and `w_zero` is their zero point.
#pragma once

#include <cmath>

#include "abi/op.h"
#include "cpu/conv/conv.h"
#include "cpu/pointwise/device.h"
#include "ops/table.h"

namespace qonnx {

template <typename Output>
class IntegerConv {
  static constexpr bool kGivesCodes = std::is_same_v<Output, uint8_t>;
  // Small enough that no product of a few sizes overflows.
  static constexpr int64_t kMostStep = 1 << 12, kMostExtent = 1 << 30;

 public:
  using Device = cpu::Device;

  explicit IntegerConv(const Attributes& attributes)
      : rank_(attributes.Constant<int8_t>(1).shape.size()),
        same_(attributes.Int("same_padding", 0, 2)),
        layer_(ReadLayer(attributes)),
        convolution_(cpu::MakeConvolution(layer_)) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Require(x.shape.size() == rank_, "the input and the weights must have the same rank");
    const size_t channel_axis = layer_.channels_first ? 1 : rank_ - 1;
    Require(static_cast<size_t>(x.shape[channel_axis]) == layer_.inputs,
            "the input's channels do not match the weights");
    const int64_t* extents = &x.shape[layer_.channels_first ? 2 : 1];
    const Images images{x.data, static_cast<size_t>(x.shape[0]),
                        Fit(layer_.vertical, rank_ == 4 ? extents[0] : 1),
                        Fit(layer_.horizontal, extents[rank_ - 3])};
    Shape shape{x.shape[0], static_cast<int64_t>(images.columns.output)};
    if (rank_ == 4) shape.insert(shape.begin() + 1, images.rows.output);
    shape.insert(kGivesCodes ? shape.end() : shape.begin() + 1, layer_.outputs);
    Output* y = context.Output<Output>(shape);
    if (images.count) convolution_->Run(context, images, y);
  }

 private:
  ConvLayer ReadLayer(const Attributes& attributes) const {
    const auto weights = attributes.Constant<int8_t>(1);
    Require((rank_ == 3 || rank_ == 4) && weights.size > 0,
            "the weights must have 3 or 4 axes, and not be empty");
    ConvLayer layer{};
    layer.outputs = static_cast<size_t>(weights.shape[0]);
    const auto groups = static_cast<size_t>(attributes.Int("group", 1));
    layer.is_depthwise = groups > 1;
    layer.channels_first = attributes.Int("channels_first", 0, 1);
    Require(groups == 1 || (kGivesCodes && !layer.channels_first && groups == layer.outputs &&
                            weights.shape[1] == 1),
            "group must be 1, or the count of channels for codes with the channels last");
    layer.inputs = groups * static_cast<size_t>(weights.shape[1]);
    layer.stage.x_zero = static_cast<uint8_t>(attributes.Int("x_zero", 0, 255));
    const auto w_zero = static_cast<int>(attributes.Int("w_zero", -128, 127));
    const size_t depth = weights.size / layer.outputs, inputs = layer.inputs / groups;
    layer.weights = {weights.data, w_zero, layer.outputs, inputs, depth / inputs, depth, 1};

    const size_t axes = rank_ - 2;
    const auto strides = attributes.Ints("strides", axes, 1, kMostStep);
    const auto dilations = attributes.Ints("dilations", axes, 1, kMostStep);
    const auto pads = attributes.Ints("pads", 2 * axes, 0, kMostStep);
    const auto window = [&](size_t axis) {
      Require(weights.shape[2 + axis] <= kMostStep, "the kernel is too large");
      const auto at = [](const Shape& values, size_t i) { return static_cast<size_t>(values[i]); };
      return Window{at(weights.shape, 2 + axis), at(strides, axis), at(dilations, axis),
                    at(pads, axis), at(pads, axes + axis)};
    };
    layer.vertical = axes == 2 ? window(0) : Window{1, 1, 1, 0, 0};
    layer.horizontal = window(axes - 1);

    layer.stage.scale = PerChannel<float>(attributes, 2, layer);
    if constexpr (kGivesCodes) {
      const auto is_finite = [](float scale) { return std::isfinite(scale); };
      Require(std::all_of(layer.stage.scale, layer.stage.scale + layer.outputs, is_finite),
              "the scales must be finite");
      layer.stage.bias = PerChannel<int32_t>(attributes, 3, layer);
      layer.table = Entries(attributes.Constant<uint8_t>(4));
      layer.stage.y_zero = static_cast<int32_t>(attributes.Int("y_zero", 0, 255));
    } else {
      layer.stage.float_bias = PerChannel<float>(attributes, 3, layer);
    }
    return layer;
  }

  template <typename T>
  static const T* PerChannel(const Attributes& attributes, size_t index, const ConvLayer& layer) {
    const auto tensor = attributes.Constant<T>(index);
    Require(tensor.size == layer.outputs, "scale and bias must have one value for each channel");
    return tensor.data;
  }

  // `same_padding` is 1 for ONNX's SAME_UPPER, and 2 for SAME_LOWER.
  Extent Fit(Window window, int64_t extent) const {
    Require(0 < extent && extent <= kMostExtent, "the image is empty, or too large");
    const auto input = static_cast<size_t>(extent);
    if (same_) {
      const size_t needed = (input - 1) / window.stride * window.stride + window.Span();
      const size_t padding = std::max(needed, input) - input;
      window.before = (padding + (same_ == 2)) / 2, window.after = padding - window.before;
    }
    const size_t padded = window.before + input + window.after;
    Require(padded >= window.Span(), "the image is smaller than the kernel");
    return {input, window.before, (padded - window.Span()) / window.stride + 1};
  }

  size_t rank_;
  int64_t same_;
  ConvLayer layer_;
  std::unique_ptr<const cpu::Convolution> convolution_;
};

inline void AddConvolutionOps(Ops& ops) {
  using abi::kFloat, abi::kInt32, abi::kInt8, abi::kUint8;
  ops.Add<IntegerConv<uint8_t>>("IntegerConv", {kUint8, kInt8, kFloat, kInt32, kUint8}, kUint8);
  ops.Add<IntegerConv<float>>("IntegerConvToFloat", {kUint8, kInt8, kFloat, kFloat}, kFloat);
}

}  // namespace qonnx
