// ImageMean(x): from uint8 [images, height, width, channels] to float [images, 1, 1, channels], the
// mean of (x - zero) * scale. It sums in the order of the pixels.
#pragma once

#include "cpu/pointwise/device.h"

namespace qonnx {

class ImageMean {
 public:
  using Device = cpu::Device;

  explicit ImageMean(const Attributes& attributes)
      : zero_(static_cast<float>(attributes.Int("zero", 0, 255))),
        scale_(attributes.Float("scale")) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    Require(x.shape.size() == 4, "the input must have 4 axes");
    Require(x.shape[1] > 0 && x.shape[2] > 0, "the image is empty");
    float* y = context.Output<float>({x.shape[0], 1, 1, x.shape[3]});
    if (x.size == 0) return;
    const auto images = static_cast<size_t>(x.shape[0]), channels = static_cast<size_t>(x.shape[3]);
    const size_t pixels = x.size / images / channels;
    constexpr size_t kLine = 64, kTaskBytes = 48 << 10;
    const size_t block = kLine * std::max<size_t>(1, kTaskBytes / kLine / pixels);
    for (size_t image = 0; image < images; ++image, y += channels) {
      const uint8_t* first = x.data + image * pixels * channels;
      context.ForBlocks(channels, block, [&](size_t begin, size_t end) {
        kernels_.sum_pixels(first + begin, pixels, channels, end - begin, zero_, scale_, y + begin);
        for (size_t c = begin; c < end; ++c) y[c] /= static_cast<float>(pixels);
      });
    }
  }

 private:
  cpu::PointwiseKernels kernels_;
  float zero_, scale_;
};

}  // namespace qonnx
