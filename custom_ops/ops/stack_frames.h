// StackFrames(x, [zero]): uint8 [n, frames, rows, columns, channels] to [n * outputs, rows,
// columns, kernel * channels]. Each pixel gets the channels of all frames under one window, so that
// a convolution over two axes computes one over three. With `group`, each group's channels stay
// together. Frames of padding hold the code `zero`, which is an attribute unless it is an input.
#pragma once

#include "ops/windows.h"

namespace qonnx {

template <typename OnDevice>
class StackFrames {
 public:
  using Device = OnDevice;

  explicit StackFrames(const Attributes& attributes)
      : windows_(attributes, attributes.Ints("kernel_shape", 1, 1, 4096)),
        groups_(static_cast<size_t>(attributes.OptionalInt("group", 1, INT32_MAX))),
        zero_(static_cast<uint8_t>(attributes.Int("zero", 0, 255))) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Require(x.shape.size() == 5 && x.shape[4] % groups_ == 0,
            "the input must have 5 axes, and whole groups of channels");
    const auto given = context.OptionalInput<uint8_t>(1);
    Require(!given || given->size == 1, "there must be one zero point");
    const Window& window = windows_.horizontal;
    const Extent frames = windows_.Fit(window, x.shape[1]);
    const auto images = static_cast<int64_t>(x.shape[0] * frames.output);
    const auto depth = static_cast<int64_t>(x.shape[4] * window.kernel);
    uint8_t* const y = context.Output<uint8_t>({images, x.shape[2], x.shape[3], depth});
    // Each group is stacked as a pixel of its own.
    const size_t pixels = x.shape[2] * x.shape[3] * groups_, channels = x.shape[4] / groups_;
    if (images == 0 || pixels * channels == 0) return;
    const size_t size = images * pixels * channels * window.kernel;
    device_.Run(context, FramesJob{x.data, y, size, pixels, channels, window, frames, zero_,
                                   given ? given->data : nullptr});
  }

 private:
  Device device_;
  Windows windows_;
  size_t groups_;
  uint8_t zero_;
};

}  // namespace qonnx
