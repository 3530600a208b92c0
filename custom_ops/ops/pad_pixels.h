// PadPixels(x, fill): uint8 [n, rows, columns, channels], with `pads` as for a Conv. The new pixels
// are `fill`, which has a code for each channel.
#pragma once

#include "cpu/device.h"

namespace qonnx {

class PadPixels {
 public:
  using Device = cpu::Device;

  explicit PadPixels(const Attributes& attributes) : pads_(attributes.Ints("pads", 4, 0, 4096)) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0), fill = context.Input<uint8_t>(1);
    Require(x.shape.size() == 4 && size_t(x.shape[3]) == fill.size,
            "the input must have 4 axes, and the fill a code for each channel");
    const int64_t rows = pads_[0] + x.shape[1] + pads_[2],
                  columns = pads_[1] + x.shape[2] + pads_[3];
    uint8_t* const y = context.Output<uint8_t>({x.shape[0], rows, columns, x.shape[3]});
    const size_t lines = x.shape[0] * rows, line = columns * fill.size,
                 inside = x.shape[2] * fill.size;
    if (lines * line == 0) return;
    const auto pad = [&](uint8_t* to, int64_t pixels) {
      while (pixels--) to = std::copy_n(fill.data, fill.size, to);
      return to;
    };
    context.ForBlocks(lines, (64 << 10) / line + 1, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        const int64_t row = int64_t(i % rows) - pads_[0];
        if (row < 0 || row >= x.shape[1]) {
          pad(y + i * line, columns);
        } else {
          const uint8_t* from = x.data + (i / rows * x.shape[1] + row) * inside;
          pad(std::copy_n(from, inside, pad(y + i * line, pads_[1])), pads_[3]);
        }
      }
    });
  }

 private:
  Shape pads_;
};

}  // namespace qonnx
