// Moves uint8 codes that have the channels last. On the CPU only.
//
//   GatherChannels(tables, slopes, offsets, x...) -> y...
//       Concatenates, splits, shuffles and pads channels. The inputs have `input_channels`, and go
//       through one row of `tables` each. The outputs have `output_channels`. For each of their
//       channels, `sources` has a channel of the joined inputs, or -1 - code for a constant.
//       With slopes and offsets, one of each for every channel of the outputs, a code then becomes
//       clip(rint(fma(slope, code, offset)), least, most).
//   SpreadPixels(x)
//       Makes `rows` by `columns` pixels of each. By `mode`: 0 repeats it; 1 is DepthToSpace in
//       mode DCR; 2 is DepthToSpace in mode CRD, and its result has the channels first.
#pragma once

#include "cpu/device.h"
#include "cpu/layout/gather.h"
#include "ops/code_arithmetic.h"
#include "ops/windows.h"

namespace qonnx {

class GatherChannels {
  static constexpr size_t kFirstImage = 3;

 public:
  using Device = cpu::Device;

  explicit GatherChannels(const Attributes& attributes) : gather_(ReadPlan(attributes)) {}

  void Compute(const Context& context) const {
    const cpu::ChannelGather::Plan& plan = gather_.plan();
    Require(context.InputCount() == kFirstImage + plan.inputs.size() &&
                context.OutputCount() == plan.outputs.size(),
            "input_channels and output_channels must have a count for each image");
    std::vector<const uint8_t*> x;
    Shape shape;
    size_t pixels = 0;
    for (const size_t channels : plan.inputs) {
      auto image = context.Input<uint8_t>(kFirstImage + x.size());
      Require(!image.shape.empty() && static_cast<size_t>(image.shape.back()) == channels,
              "an input does not have its input_channels");
      image.shape.back() = 0;
      Require(x.empty() || image.shape == shape, "the inputs must differ only in their channels");
      shape = std::move(image.shape), pixels = image.size / channels;
      x.push_back(image.data);
    }
    std::vector<uint8_t*> y;
    for (const size_t channels : plan.outputs) {
      shape.back() = static_cast<int64_t>(channels);
      y.push_back(context.Output<uint8_t>(shape, y.size()));
      Require(y.back() || !pixels, "an output is missing");
    }
    if (pixels) gather_.Run(context, x.data(), y.data(), pixels);
  }

 private:
  static cpu::ChannelGather::Plan ReadPlan(const Attributes& attributes) {
    cpu::ChannelGather::Plan plan{};
    const auto read_counts = [&](const char* name, std::vector<size_t>& counts) {
      int64_t total = 0;
      for (const int64_t count : attributes.Ints(name, 1, Windows::kMostExtent)) {
        counts.push_back(static_cast<size_t>(count)), total += count;
      }
      Require(total > 0, "there must be an input and an output");
      return total;
    };
    const int64_t inputs = read_counts("input_channels", plan.inputs);
    const auto outputs = static_cast<size_t>(read_counts("output_channels", plan.outputs));
    plan.sources = attributes.Ints("sources", outputs, -256, inputs - 1);
    const auto tables = attributes.Constant<uint8_t>(0);
    Require(tables.size == 256 * plan.inputs.size(), "each input needs a table of 256 codes");
    plan.tables = tables.data;
    const auto slopes = attributes.Constant<float>(1), offsets = attributes.Constant<float>(2);
    Require(slopes.size == offsets.size && (slopes.size == 0 || slopes.size == outputs),
            "slopes and offsets must be empty, or have a value for each channel");
    for (size_t i = 0; i < slopes.size; ++i) {
      RequireFits(std::fabs(slopes.data[i]) * 255 + std::fabs(offsets.data[i]));
      plan.slopes.push_back(slopes.data[i]), plan.offsets.push_back(offsets.data[i]);
    }
    plan.least = static_cast<uint8_t>(attributes.Int("least", 0, 255));
    plan.most = static_cast<uint8_t>(attributes.Int("most", 0, 255));
    return plan;
  }

  cpu::ChannelGather gather_;
};

class SpreadPixels {
  enum Mode { kRepeat, kToPixels, kToPlanes };

 public:
  using Device = cpu::Device;

  explicit SpreadPixels(const Attributes& attributes)
      : rows_(static_cast<size_t>(attributes.Int("rows", 1, Windows::kMostStep))),
        columns_(static_cast<size_t>(attributes.Int("columns", 1, Windows::kMostStep))),
        mode_(static_cast<Mode>(attributes.Int("mode", kRepeat, kToPlanes))) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Require(x.shape.size() == 4, "the input must have 4 axes");
    const auto height = static_cast<size_t>(x.shape[1]), width = static_cast<size_t>(x.shape[2]);
    const auto depth = static_cast<size_t>(x.shape[3]);
    const size_t shares = mode_ == kRepeat ? 1 : rows_ * columns_, channels = depth / shares;
    Require(depth % shares == 0, "the channels must be a multiple of rows * columns");
    Shape shape{x.shape[0], static_cast<int64_t>(height * rows_),
                static_cast<int64_t>(width * columns_)};
    shape.insert(mode_ == kToPlanes ? shape.begin() + 1 : shape.end(), channels);
    uint8_t* const y = context.Output<uint8_t>(shape);
    if (x.size == 0) return;
    // What one pixel gives to one row of one plane.
    const size_t planes = mode_ == kToPlanes ? channels : 1, run = columns_ * channels / planes;
    const auto spread = [&](size_t row) {
      const uint8_t* from = x.data + row * width * depth;
      for (size_t piece = 0; piece < planes * rows_; ++piece) {
        const size_t plane = row / height * planes + piece / rows_;
        uint8_t* to = y + ((plane * height + row % height) * rows_ + piece % rows_) * width * run;
        if (mode_ != kRepeat) layout_.copy({from + piece * run, depth}, {to, run}, run, width);
        for (size_t i = 0; mode_ == kRepeat && i < columns_; ++i) {
          layout_.copy({from, depth}, {to + i * depth, run}, depth, width);
        }
      }
    };
    constexpr size_t kTaskBytes = 64 << 10;
    context.ForBlocks(x.size / width / depth,
                      cpu::DivideUp(kTaskBytes, planes * rows_ * width * run),
                      [&](size_t begin, size_t end) {
                        for (size_t row = begin; row < end; ++row) spread(row);
                      });
  }

 private:
  size_t rows_, columns_;
  Mode mode_;
  cpu::LayoutConfig layout_ = cpu::SelectConfig<cpu::LayoutConfig>();
};

}  // namespace qonnx
