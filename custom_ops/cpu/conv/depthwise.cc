// Depthwise convolution: a few vectors of channels at a time, over a ring of spread input rows.
#include "cpu/conv/config.h"
#include "cpu/conv/stage.h"
#include "cpu/gemm/channel_parameters.h"
#include "cpu/scratch.h"

namespace qonnx::cpu {
namespace {

// Some outputs along one axis that are a dilation apart, and so read inputs that far apart.
struct Phase {
  DepthwiseAxis axis;
  // From the first of the inputs that are at hand, to the first that is read.
  size_t x_offset = 0;

  Phase(const Window& window, size_t before, Range inputs, size_t first, size_t count, size_t step)
      : axis{window.kernel, window.stride, count, 0, 0, step * window.dilation} {
    const size_t start = first * window.stride, gap = window.dilation;
    const size_t positions = (count - 1) * window.stride + window.kernel;
    const auto positions_below = [&](size_t input) {
      const size_t distance = std::max(input + before, start) - start;
      return std::min(positions, gap == 1 ? distance : DivideUp(distance, gap));
    };
    axis.before = positions_below(inputs.first);
    axis.inside = positions_below(inputs.end) - axis.before;
    if (axis.inside) x_offset = (start + axis.before * gap - before - inputs.first) * step;
  }
};

class Depthwise final : public Stage {
 public:
  explicit Depthwise(const ConvLayer& layer)
      : Stage(layer),
        layer_(layer),
        channels_(layer, config_.depthwise_vectors[kQuads] * lanes_),
        // Arm's microkernels for quads give only codes.
        packing_(config_.depthwise[kQuads] && channels_.weights_fit_bytes() && !gives_floats
                     ? kQuads
                     : kPairs),
        part_channels_(config_.depthwise_vectors[packing_] * lanes_),
        per_lane_(packing_ == kQuads ? 4 : 2),
        groups_(DivideUp(horizontal.kernel, per_lane_)),
        part_size_(vertical.kernel * groups_ * part_channels_) {
    parts = DivideUp(outputs, part_channels_), table = channels_.table();
    Pack(layer.weights);
    // The ring is to stay in the first cache. The microkernel takes 7 pixels at a time.
    constexpr size_t kRingBytes = 18 << 10;
    const size_t positions = kRingBytes / (vertical.kernel * part_channels_ * sizeof(int32_t));
    most_columns_ = std::max<size_t>(1, positions / horizontal.stride / 7) * 7;
  }

  Cuts CutsFor(const Geometry&) const override {
    // Rows that two bands share are spread twice.
    const size_t rows = std::max<size_t>(4 * (vertical.Span() - 1) / vertical.stride, 1);
    return {rows, 1, parts, DivideUp(outputs, lanes_) * (vertical.kernel * groups_ + 6)};
  }

  void Run(const Band& band) const override {
    const size_t width = band.geometry.columns.output, down = vertical.dilation;
    const size_t across = horizontal.dilation, padded = parts * part_channels_;
    int32_t* const sums =
        gives_floats ? Scratch<int32_t>(kSums, {band.rows.size(), width, padded}) : nullptr;
    for (size_t row = 0; row < std::min(down, band.rows.size()); ++row) {
      for (size_t phase = 0; phase < std::min(across, width); ++phase) {
        for (size_t column = phase; column < width; column += most_columns_ * across) {
          RunBlock(band, row, DivideUp(band.rows.size() - row, down), column,
                   std::min(most_columns_, DivideUp(width - column, across)), sums);
        }
      }
    }
    if (!sums) return;
    const size_t first = band.parts.first * part_channels_;
    Results results = channels_.ResultsOf(
        first, std::min(band.parts.end * part_channels_, outputs) - first, band.run_time);
    results.sums = sums + first, results.stride = padded;
    StoreFloats(config_, layer_, band, first, results);
  }

 private:
  // A row of the kernel is cut into groups of as many taps as fit a lane. Only the first group can
  // be short: the pixels before the window get weights of 0.
  void Pack(const WeightMatrix& weights) {
    weights_ = Buffer<int32_t>({parts, part_size_});
    std::fill_n(weights_.data(), weights_.size(), 0);
    for (size_t channel = 0; channel < outputs; ++channel) {
      int32_t* to = &weights_[channel / part_channels_ * part_size_ + channel % part_channels_];
      for (size_t row = 0; row < vertical.kernel; ++row) {
        for (size_t group = 0; group < groups_; ++group, to += part_channels_) {
          const size_t last = horizontal.kernel - 1 - (groups_ - 1 - group) * per_lane_;
          int w[4] = {};
          for (size_t back = 0; back < per_lane_ && back <= last; ++back) {
            w[per_lane_ - 1 - back] = weights.At(channel, row * horizontal.kernel + last - back);
          }
          *to = packing_ == kQuads ? PackQuad(w) : PackPair(w[0], w[1]);
        }
      }
    }
  }

  // `row` counts from the band's first. The results go to `sums`, unless that is null.
  void RunBlock(const Band& band, size_t row, size_t rows, size_t column, size_t columns,
                int32_t* sums) const {
    const Extent& extent = band.geometry.columns;
    const size_t line = extent.input * outputs;
    const Phase down(vertical, band.geometry.rows.before, band.x_rows, band.rows.first + row, rows,
                     line);
    const Phase across(horizontal, extent.before, {0, extent.input}, column, columns, outputs);
    DepthwiseBlock block{};
    block.x_end = band.x + band.x_rows.size() * line,
    block.x_zero = static_cast<uint8_t>(band.InputZero(layer_));
    block.down = down.axis, block.across = across.axis;
    const size_t pixel = sums ? parts * part_channels_ : outputs;
    block.y_step = vertical.dilation * extent.output * pixel;
    block.ring = Scratch<int32_t>(
        kTransformed,
        {vertical.kernel, (columns - 1) * horizontal.stride + horizontal.kernel, part_channels_});
    const size_t place = (row * extent.output + column) * pixel;
    for (size_t part = band.parts.first; part < band.parts.end; ++part) {
      const size_t first = part * part_channels_;
      block.x = band.x + down.x_offset + across.x_offset + first;
      block.weights = &weights_[part * part_size_];
      block.results =
          channels_.ResultsOf(first, std::min(part_channels_, outputs - first), band.run_time);
      block.results.stride = horizontal.dilation * pixel;
      if (sums) {
        block.results.sums = sums + place + first;
      } else {
        block.results.codes = static_cast<uint8_t*>(band.y) + place + first;
      }
      config_.depthwise[packing_](block);
    }
  }

  const ConvConfig config_ = SelectConfig<ConvConfig>();
  const size_t lanes_ = SelectConfig<GemmConfig>().lanes;
  const ConvLayer layer_;
  const ChannelParameters channels_;
  const Packing packing_;
  const size_t part_channels_, per_lane_, groups_, part_size_;
  size_t most_columns_;
  Buffer<int32_t> weights_;
};

}  // namespace

std::unique_ptr<Stage> MakeDepthwise(const ConvLayer& layer) {
  return std::make_unique<Depthwise>(layer);
}

}  // namespace qonnx::cpu
