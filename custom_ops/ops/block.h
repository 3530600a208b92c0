// Convolutions in a row with what surrounds them, on a few rows of pixels at a time. On the CPU
// only. The result is that of the single ops, one after the other.
//
//   IntegerBlock(x, x_table, gate, residual, sum_table, means_table, layers...) -> y, means
//
// There are `layers` layers, from 1 to 3. Each is an IntegerConv, with its four constants as
// inputs, and its attributes after `0_`, `1_` or `2_`. These are optional:
//
//   if `gated`       x goes through IntegerMul with x_table, and a code per image and channel.
//   if `adds`        The last layer is an IntegerConvAdd, whose residual may be broadcast.
//   if `averages`    `means` is means_table[IntegerGlobalAveragePool(y)], with attributes `mean_`.
//
// IntegerBlockFromFloat takes floats with the channels first, through QuantizeCodes with x_table.
#pragma once

#include "cpu/device.h"
#include "ops/convolution.h"
#include "ops/pooling.h"

namespace qonnx {

template <typename Input>
class IntegerBlock {
  enum { kX, kXTable, kGate, kResidual, kSumTable, kMeansTable, kFirstLayer };
  static constexpr bool kQuantizes = std::is_same_v<Input, float>;

 public:
  using Device = cpu::Device;
  static constexpr size_t kMostLayers = cpu::kMostLayers, kLayerInputs = 4;

  explicit IntegerBlock(const Attributes& attributes)
      : is_gated_(attributes.Int("gated", 0, !kQuantizes)),
        adds_(attributes.Int("adds", 0, 1)),
        averages_(attributes.Int("averages", 0, 1)) {
    for (size_t i = 0, count = attributes.Int("layers", 1, kMostLayers); i < count; ++i) {
      const std::string prefix = std::to_string(i) + '_';
      layers_.emplace_back(attributes.Part(prefix, kFirstLayer - 1 + i * kLayerInputs), true);
      const ConvLayer& layer = layers_[i].layer;
      Require(layers_[i].rank == layers_[0].rank, "the layers must have the same rank");
      Require(i == 0 || (layer.InputBytes() == layers_[i - 1].layer.OutputBytes() &&
                         !layer.channels_first),
              "each layer must take the channels of the one before");
    }
    AddInputStage(attributes);
    for (const ConvSpec& spec : layers_) chain_.Add(spec.layer);
    if (adds_) {
      sums_ = Sums(attributes), is_residual_first_ = attributes.Int("residual_first", 0, 1);
    }
    if (averages_) average_ = ReadAverage(attributes.Part("mean_", 0));
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<Input>(kX);
    cpu::ChainJob job{};
    Shape shape = x.shape;
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Images images = layers_[i].Fit(shape);
      chain_.Place(i, images, job);
      shape = layers_[i].ResultShape(images);
    }
    job.x = x.data, job.images = static_cast<size_t>(shape[0]);
    if (is_gated_) {
      const auto gate = context.Input<uint8_t>(kGate);
      Require(gate.shape == OnePixel(x.shape), "the gate must have a code per image and channel");
      job.gate = gate.data;
    }
    if (averages_) {
      Require(job.geometry[chain_.size() - 1].OutputPixels() <= INT32_MAX / 255,
              "the image is too large for an int32 sum");
      job.means = context.Output<uint8_t>(OnePixel(shape), 1);
      job.average = average_, job.means_table = Entries(context.Input<uint8_t>(kMeansTable));
    }
    if (adds_) {
      const auto other = context.Input<uint8_t>(kResidual);
      if (other.shape != shape) return RunAndBroadcast(context, job, shape, other);
      const bool swaps = Sums::Swaps(shape, shape);
      job.residual = {other.data, Entries(context.Input<uint8_t>(kSumTable)), sums_.Ordered(swaps),
                      is_residual_first_ != swaps};
    }
    job.y = context.Output<uint8_t>(shape);
    if (job.images) chain_.Run(context, job);
  }

 private:
  void AddInputStage(const Attributes& attributes) {
    if (!kQuantizes && !is_gated_) return;
    const ConvLayer& first = layers_[0].layer;
    Require(first.channels_first == kQuantizes, "floats have the channels first, gated codes last");
    Require(!first.takes_words, "a gate multiplies bytes");
    const uint8_t* table = Entries(attributes.Constant<uint8_t>(kXTable));
    if (is_gated_) return chain_.Add(cpu::MakeGate(first.inputs, ReadProduct(attributes), table));
    QuantizeJob quantizer{};
    quantizer.scale = attributes.Float("scale");
    quantizer.zero = static_cast<int32_t>(attributes.Int("zero", 0, 255));
    chain_.Add(cpu::MakeInterleaver(first.inputs, &quantizer, table));
  }

  static Shape OnePixel(Shape shape) {
    std::fill(shape.begin() + 1, shape.end() - 1, 1);
    return shape;
  }

  void RunAndBroadcast(const Context& context, cpu::ChainJob job, const Shape& shape,
                       const Tensor<uint8_t>& other) const {
    Require(!averages_, "with means, the residual must have the result's shape");
    std::vector<uint8_t> codes(job.images * job.geometry[chain_.size() - 1].OutputPixels() *
                               layers_.back().layer.OutputBytes());
    job.y = codes.data();
    if (job.images) chain_.Run(context, job);
    const Shape &a = is_residual_first_ ? other.shape : shape,
                &b = is_residual_first_ ? shape : other.shape;
    const Shape result = BroadcastShape(a, b);
    ArithmeticJob sum{};
    sum.form = Form::kAdd, sum.y = context.Output<uint8_t>(result), sum.size = 1;
    for (const int64_t extent : result) sum.size *= static_cast<size_t>(extent);
    if (sum.size == 0) return;
    sum.operands[0] = is_residual_first_ ? other.data : codes.data();
    sum.operands[1] = sum.operands[2] = is_residual_first_ ? codes.data() : other.data;
    sum.broadcast = PlanBroadcast(result, {&a, &b, &b});
    sum.is_swapped = Sums::Swaps(a, b), sum.sum = sums_.Ordered(sum.is_swapped);
    sum.table = Entries(context.Input<uint8_t>(kSumTable));
    device_.Run(context, sum);
  }

  bool is_gated_, adds_, averages_, is_residual_first_ = false;
  std::vector<ConvSpec> layers_;
  cpu::Chain chain_;
  Device device_;
  Sums sums_;
  Average average_{};
};

}  // namespace qonnx
