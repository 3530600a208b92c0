// Depthwise convolution: one vector of channels at a time, over a ring of spread input rows.
#include <cstring>
#include <utility>

#include "cpu/conv/config.h"
#include "cpu/conv/tasks.h"
#include "cpu/gemm/channel_parameters.h"

namespace qonnx::cpu {
namespace {

class Depthwise final : public Convolution {
 public:
  explicit Depthwise(const ConvLayer& layer)
      : layer_(layer),
        channels_(layer.weights, layer.stage, config_.lanes),
        lookup_(pointwise_, layer.table),
        packing_(config_.depthwise[kQuads].convolve && channels_.weights_fit_bytes() ? kQuads
                                                                                     : kPairs),
        per_lane_(packing_ == kQuads ? 4 : 2),
        groups_(DivideUp(layer.horizontal.kernel, per_lane_)),
        tap_count_(layer.vertical.kernel * groups_),
        vectors_(DivideUp(layer.outputs, config_.lanes)),
        weights_({vectors_, tap_count_, config_.lanes}) {
    Pack();
  }

  void Run(const Context& context, const Images& images, void* y) const override {
    // Rows that two tasks share are spread twice, so a task takes many.
    constexpr size_t kLeastRows = 14, kTaskBytes = 32 << 10;
    const size_t wanted = kTaskBytes / (images.columns.output * layer_.outputs);
    const TaskPlan plan{EvenRows(images.rows.output, std::max(kLeastRows, wanted)), vectors_,
                        tap_count_ + 12};
    auto* codes = static_cast<uint8_t*>(y);
    RunTasks(context, images, plan, layer_.outputs, codes, &lookup_,
             [&](const Task& task) { RunTask(images, task, codes); });
  }

 private:
  // A row of the kernel is cut into groups of as many taps as fit a lane. This is a group's last
  // tap. Only the first group can be short: the pixels before the window get weights of 0.
  size_t LastTap(size_t group) const {
    return layer_.horizontal.kernel - 1 - (groups_ - 1 - group) * per_lane_;
  }

  void Pack() {
    const size_t lanes = config_.lanes, width = layer_.horizontal.kernel;
    std::fill_n(weights_.data(), weights_.size(), 0);
    for (size_t channel = 0; channel < layer_.outputs; ++channel) {
      for (size_t tap = 0; tap < tap_count_; ++tap) {
        const size_t row = tap / groups_ * width;
        const size_t last = LastTap(tap % groups_);
        int w[4] = {};
        for (size_t back = 0; back < per_lane_ && back <= last; ++back) {
          w[per_lane_ - 1 - back] = layer_.weights.At(channel, row + last - back);
        }
        weights_[(channel / lanes * tap_count_ + tap) * lanes + channel % lanes] =
            packing_ == kQuads ? PackQuad(w) : PackPair(w[0], w[1]);
      }
    }
  }

  void RunTask(const Images& images, const Task& task, uint8_t* y) const {
    const DepthwiseLoops& loops = config_.depthwise[packing_];
    const Window &vertical = layer_.vertical, &horizontal = layer_.horizontal;
    const size_t lanes = config_.lanes, channels = layer_.outputs;
    const size_t height = images.rows.input, row_bytes = images.columns.input * channels;
    const size_t positions = horizontal.Reach(images.columns.output), slot_size = positions * lanes;
    // A power of two, so that finding a slot takes no division. One more holds the padding.
    size_t slots = 1;
    while (slots < std::min(vertical.Span(), height)) slots *= 2;
    const Buffer<int32_t> ring({slots + 1, positions, lanes});
    std::vector<size_t> held(slots);
    std::vector<const int32_t*> taps(tap_count_);
    std::vector<uint8_t> last_row;

    int32_t* const padding = &ring[slots * slot_size];
    DepthwiseInput input{
        nullptr, channels, 0, 0, positions, horizontal.dilation, layer_.stage.x_zero, padding};
    loops.spread(input);
    input.before = images.columns.before, input.width = images.columns.input;
    DepthwiseOutput output{taps.data(),
                           nullptr,
                           tap_count_,
                           horizontal.stride,
                           images.columns.output,
                           0,
                           0,
                           channels_.requantization(),
                           nullptr,
                           channels};
    const uint8_t* const image = images.data + task.image * height * row_bytes;
    const uint8_t* const end = images.data + images.count * height * row_bytes;

    // Rows count without the padding, and wrap round above the image.
    const auto spread = [&](size_t row) {
      if (row >= height) return padding;
      const size_t slot = row & (slots - 1);
      input.spread = &ring[slot * slot_size];
      if (std::exchange(held[slot], row) == row) return input.spread;
      const uint8_t* x = image + row * row_bytes;
      if (output.channels < lanes && static_cast<size_t>(end - x) < row_bytes + lanes) {
        // A whole vector would reach past the tensor.
        last_row.resize(row_bytes + lanes);
        x = static_cast<uint8_t*>(std::memcpy(last_row.data(), x, row_bytes));
      }
      input.x = x + output.first_channel;
      loops.spread(input);
      return input.spread;
    };

    for (size_t vector = task.first_part; vector < task.end_part; ++vector) {
      std::fill(held.begin(), held.end(), height);
      output.first_channel = vector * lanes;
      output.channels = std::min(lanes, channels - output.first_channel);
      output.weights = &weights_[vector * tap_count_ * lanes];
      for (size_t row = task.first_row; row < task.first_row + task.rows; ++row) {
        const int32_t** tap = taps.data();
        for (size_t k = 0; k < vertical.kernel; ++k) {
          const int32_t* first =
              spread(row * vertical.stride + k * vertical.dilation - images.rows.before);
          for (size_t group = 0; group < groups_; ++group) {
            *tap++ = first + LastTap(group) * horizontal.dilation * lanes;
          }
        }
        output.y = y + (task.image * images.rows.output + row) * output.width * channels;
        loops.convolve(output);
      }
    }
  }

  const ConvConfig config_ = SelectConfig<ConvConfig>();
  const PointwiseKernels pointwise_;
  const ConvLayer layer_;
  const ChannelParameters channels_;
  const Lookup lookup_;
  const Packing packing_;
  const size_t per_lane_, groups_, tap_count_, vectors_;
  const Buffer<int32_t> weights_;
};

}  // namespace

std::unique_ptr<Convolution> MakeDepthwise(const ConvLayer& layer) {
  return std::make_unique<Depthwise>(layer);
}

}  // namespace qonnx::cpu
