// Convolutions of uint8 codes over one or two axes. No sum saturates.
//
//   IntegerConv(x, weights, scale, bias, table)
//       table[rint(float(sum + bias) * scale) + y_zero], with the channels last
//   IntegerConvAdd(x, weights, scale, bias, table, residual, sum_table)
//       IntegerAdd(IntegerConv(...), residual, sum_table), for a residual of the result's shape.
//       With `residual_first`, the two terms change places.
//   IntegerConvToFloat(x, weights, scale, bias)
//       float(sum) * scale + bias, with the channels first
//   IntegerConvToFloatPixels(x, weights, scale, bias)
//       The same with the channels last
//
// The weights are int8, laid out as for ONNX's Conv, and `w_zero` is their zero point. `table`
// may also be the bytes of a ChannelTable for each output channel. There are these flags:
//
//   takes_words   x has 16-bit codes, each as two channels of bytes. The sums wrap round.
//   has_steps     The codes come from the float result, through `steps` (FloatSteps), and `bias` is
//                 not read. `scale` has rows: the scale, the float bias, and one for each step.
//   gives_words   Those codes have 16 bits, and no table.
#pragma once

#include "ops/code_arithmetic.h"
#include "ops/output_stage.h"
#include "ops/windows.h"

namespace qonnx {

// What the attributes and inputs 1 to 4 say about a layer.
class ConvSpec {
 public:
  ConvSpec(const Attributes& attributes, bool gives_codes, bool gives_float_pixels = false,
           size_t float_bias_place = 3)
      : windows_(attributes, KernelShape(attributes.Constant<int8_t>(1))) {
    const auto weights = attributes.Constant<int8_t>(1);
    layer.gives_float_pixels = gives_float_pixels;
    rank = weights.shape.size();
    layer.outputs = static_cast<size_t>(weights.shape[0]);
    const auto groups = static_cast<size_t>(attributes.Int("group", 1));
    const auto inputs = static_cast<size_t>(weights.shape[1]), depth = weights.size / layer.outputs;
    layer.is_depthwise = groups > 1 && groups == layer.outputs && inputs == 1;
    layer.channels_first = attributes.Int("channels_first", 0, 1);
    Require(layer.outputs % groups == 0, "group must be a divisor of the output channels");
    const auto w_zero = static_cast<int>(attributes.Int("w_zero", -128, 127));
    layer.inputs = groups * inputs;
    layer.weights = {weights.data, w_zero, layer.outputs, inputs, depth / inputs, depth, 1};
    layer.vertical = windows_.vertical, layer.horizontal = windows_.horizontal;
    ReadOutputStage(attributes, gives_codes, layer);
    if (!gives_codes)
      layer.stage.float_bias = PerChannel<float>(attributes, float_bias_place, layer.outputs);
  }

  // A layer over one axis has a single row, which cannot be cut into bands. As a column it can.
  // With few channels, it is better off reading all taps in one run.
  void PreferColumn() {
    constexpr size_t kLeastInputs = 16;
    is_column_ = rank == 3 && !layer.is_depthwise && layer.inputs >= kLeastInputs;
    if (is_column_) std::swap(layer.vertical, layer.horizontal);
  }

  // Images of that shape, without their data.
  Images Fit(const Shape& x) const {
    Require(x.size() == rank, "the input and the weights must have the same rank");
    Require(static_cast<size_t>(x[layer.channels_first ? 1 : rank - 1]) == layer.InputBytes(),
            "the input's channels do not match the weights");
    const int64_t* extents = &x[layer.channels_first ? 2 : 1];
    return {nullptr, static_cast<size_t>(x[0]),
            windows_.Fit(layer.vertical, rank == 4 || is_column_ ? extents[0] : 1),
            windows_.Fit(layer.horizontal, is_column_ ? 1 : extents[rank - 3])};
  }

  Shape ResultShape(const Images& images) const {
    Shape shape{static_cast<int64_t>(images.count), static_cast<int64_t>(images.columns.output)};
    if (is_column_) shape[1] = static_cast<int64_t>(images.rows.output);
    if (rank == 4) shape.insert(shape.begin() + 1, images.rows.output);
    shape.insert(layer.table || layer.gives_float_pixels ? shape.end() : shape.begin() + 1,
                 layer.OutputBytes());
    return shape;
  }

  size_t rank;
  ConvLayer layer{};

 private:
  static Shape KernelShape(const Tensor<int8_t>& weights) {
    Require((weights.shape.size() == 3 || weights.shape.size() == 4) && weights.size > 0,
            "the weights must have 3 or 4 axes, and not be empty");
    return {weights.shape.begin() + 2, weights.shape.end()};
  }

  Windows windows_;
  bool is_column_ = false;
};

template <typename OnDevice, typename Output, bool kAddsResidual = false,
          bool kGivesFloatPixels = false>
class IntegerConv {
 public:
  using Device = OnDevice;

  explicit IntegerConv(const Attributes& attributes)
      : spec_(attributes, std::is_same_v<Output, uint8_t>, kGivesFloatPixels) {
    if (Device::kIsHost) spec_.PreferColumn();
    convolution_ = Device::MakeConvolution(spec_.layer);
    if constexpr (kAddsResidual) {
      sums_ = Sums(attributes);
      is_residual_first_ = attributes.Int("residual_first", 0, 1);
    }
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Images images = spec_.Fit(x.shape);
    images.data = x.data;
    const Shape shape = spec_.ResultShape(images);
    Output* y = context.Output<Output>(shape);
    if constexpr (kAddsResidual) {
      ConvolveAndAdd(context, images, shape, y);
    } else if (images.count) {
      convolution_->Run(context, images, y);
    }
  }

 private:
  void ConvolveAndAdd(const Context& context, const Images& images, const Shape& shape,
                      uint8_t* y) const {
    const auto other = context.Input<uint8_t>(5);
    Require(other.shape == shape, "the residual must have the result's shape");
    const bool swaps = Sums::Swaps(shape, shape);
    const Residual residual{other.data, Entries(context.Input<uint8_t>(6)), sums_.Ordered(swaps),
                            is_residual_first_ != swaps};
    if (other.size) convolution_->Run(context, images, y, residual);
  }

  ConvSpec spec_;
  std::unique_ptr<const typename Device::Convolution> convolution_;
  Sums sums_;
  bool is_residual_first_ = false;
};

}  // namespace qonnx
