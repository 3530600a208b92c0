// The attributes that place the windows of a convolution or a pooling, over one or two axes:
// `strides`, `dilations` and `pads` as in ONNX, and `same_padding`, which is 0, or 1 for ONNX's
// SAME_UPPER, or 2 for SAME_LOWER.
#pragma once

#include "abi/context.h"
#include "jobs/convolution.h"

namespace qonnx {

class Windows {
 public:
  // Small enough that no product of a few sizes overflows.
  static constexpr int64_t kMostStep = 1 << 12, kMostExtent = 1 << 30;

  Window vertical{1, 1, 1, 0, 0}, horizontal{};

  Windows(const Attributes& attributes, const Shape& kernel)
      : same_(attributes.Int("same_padding", 0, 2)) {
    const size_t axes = kernel.size();
    const auto strides = attributes.Ints("strides", axes, 1, kMostStep);
    const auto dilations = attributes.Ints("dilations", axes, 1, kMostStep);
    const auto pads = attributes.Ints("pads", 2 * axes, 0, kMostStep);
    const auto window = [&](size_t axis) {
      Require(kernel[axis] <= kMostStep, "the kernel is too large");
      const auto at = [](const Shape& values, size_t i) { return static_cast<size_t>(values[i]); };
      return Window{at(kernel, axis), at(strides, axis), at(dilations, axis), at(pads, axis),
                    at(pads, axes + axis)};
    };
    if (axes == 2) vertical = window(0);
    horizontal = window(axes - 1);
  }

  // With the padding that it has on an image of that extent.
  Window Padded(Window window, int64_t extent) const {
    Require(0 < extent && extent <= kMostExtent, "the image is empty, or too large");
    if (same_) {
      const auto input = static_cast<size_t>(extent);
      const size_t needed = (input - 1) / window.stride * window.stride + window.Span();
      const size_t padding = std::max(needed, input) - input;
      window.before = (padding + (same_ == 2)) / 2, window.after = padding - window.before;
    }
    return window;
  }

  // For a convolution, whose windows all lie inside the padded image.
  Extent Fit(Window window, int64_t extent) const {
    window = Padded(window, extent);
    const auto input = static_cast<size_t>(extent);
    const size_t padded = window.before + input + window.after;
    Require(padded >= window.Span(), "the image is smaller than the kernel");
    return {input, window.before, (padded - window.Span()) / window.stride + 1};
  }

 private:
  int64_t same_;
};

}  // namespace qonnx
