// Convolutions of uint8 codes over one or two axes, dense or depthwise. No sum saturates.
//
//   IntegerConv(x, weights, scale, bias, table)
//       table[rint(float(sum + bias) * scale) + y_zero], with the channels last
//   IntegerConvAdd(x, weights, scale, bias, table, residual, sum_table)
//       IntegerAdd(IntegerConv(...), residual, sum_table), for a residual of the result's shape.
//       With `residual_first`, the two terms change places.
//   IntegerConvToFloat(x, weights, scale, bias)
//       float(sum) * scale + bias, with the channels first; dense only
//
// The weights are int8, laid out as for ONNX's Conv, and `w_zero` is their zero point.
#pragma once

#include "ops/code_arithmetic.h"
#include "ops/output_stage.h"
#include "ops/windows.h"

namespace qonnx {

template <typename OnDevice, typename Output, bool kAddsResidual = false>
class IntegerConv {
  static constexpr bool kGivesCodes = std::is_same_v<Output, uint8_t>;

 public:
  using Device = OnDevice;

  explicit IntegerConv(const Attributes& attributes)
      : rank_(attributes.Constant<int8_t>(1).shape.size()),
        windows_(attributes, KernelShape(attributes.Constant<int8_t>(1))),
        layer_(ReadLayer(attributes)),
        convolution_(Device::MakeConvolution(layer_)) {
    if constexpr (kAddsResidual) {
      sums_ = Sums(attributes);
      is_residual_first_ = attributes.Int("residual_first", 0, 1);
    }
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Require(x.shape.size() == rank_, "the input and the weights must have the same rank");
    const size_t channel_axis = layer_.channels_first ? 1 : rank_ - 1;
    Require(static_cast<size_t>(x.shape[channel_axis]) == layer_.inputs,
            "the input's channels do not match the weights");
    const int64_t* extents = &x.shape[layer_.channels_first ? 2 : 1];
    const Images images{x.data, static_cast<size_t>(x.shape[0]),
                        windows_.Fit(layer_.vertical, rank_ == 4 ? extents[0] : 1),
                        windows_.Fit(layer_.horizontal, extents[rank_ - 3])};
    Shape shape{x.shape[0], static_cast<int64_t>(images.columns.output)};
    if (rank_ == 4) shape.insert(shape.begin() + 1, images.rows.output);
    shape.insert(kGivesCodes ? shape.end() : shape.begin() + 1, layer_.outputs);
    Output* y = context.Output<Output>(shape);
    if constexpr (kAddsResidual) {
      ConvolveAndAdd(context, images, shape, y);
    } else if (images.count) {
      convolution_->Run(context, images, y);
    }
  }

 private:
  static Shape KernelShape(const Tensor<int8_t>& weights) {
    Require((weights.shape.size() == 3 || weights.shape.size() == 4) && weights.size > 0,
            "the weights must have 3 or 4 axes, and not be empty");
    return {weights.shape.begin() + 2, weights.shape.end()};
  }

  ConvLayer ReadLayer(const Attributes& attributes) const {
    const auto weights = attributes.Constant<int8_t>(1);
    ConvLayer layer{};
    layer.outputs = static_cast<size_t>(weights.shape[0]);
    const auto groups = static_cast<size_t>(attributes.Int("group", 1));
    layer.is_depthwise = groups > 1;
    layer.channels_first = attributes.Int("channels_first", 0, 1);
    Require(groups == 1 || (kGivesCodes && !layer.channels_first && groups == layer.outputs &&
                            weights.shape[1] == 1),
            "group must be 1, or the count of channels for codes with the channels last");
    const auto inputs = static_cast<size_t>(weights.shape[1]), depth = weights.size / layer.outputs;
    const auto w_zero = static_cast<int>(attributes.Int("w_zero", -128, 127));
    layer.inputs = groups * inputs;
    layer.weights = {weights.data, w_zero, layer.outputs, inputs, depth / inputs, depth, 1};
    layer.vertical = windows_.vertical, layer.horizontal = windows_.horizontal;
    ReadOutputStage(attributes, kGivesCodes, layer);
    if (!kGivesCodes) layer.stage.float_bias = PerChannel<float>(attributes, 3, layer.outputs);
    return layer;
  }

  void ConvolveAndAdd(const Context& context, const Images& images, const Shape& shape,
                      uint8_t* y) const {
    const auto other = context.Input<uint8_t>(5);
    Require(other.shape == shape, "the residual must have the result's shape");
    const bool swaps = Sums::Swaps(shape, shape);
    const Residual residual{other.data, Entries(context.Input<uint8_t>(6)), sums_.Ordered(swaps),
                            is_residual_first_ != swaps};
    if (other.size == 0) return;
    if constexpr (Device::kIsHost) {
      convolution_->Run(context, images, y);
      ArithmeticJob job{};
      job.form = Form::kAdd;
      job.operands[0] = y, job.operands[1] = job.operands[2] = residual.codes;
      job.y = y, job.size = other.size;
      job.broadcast = PlanBroadcast(shape, {&shape, &shape, &shape});
      job.sum = residual.sum, job.is_swapped = residual.is_first, job.table = residual.table;
      device_.Run(context, job);
    } else {
      convolution_->Run(context, images, y, residual);
    }
  }

  Device device_;
  size_t rank_;
  Windows windows_;
  ConvLayer layer_;
  std::unique_ptr<const typename Device::Convolution> convolution_;
  Sums sums_;
  bool is_residual_first_ = false;
};

}  // namespace qonnx
