// Pooling of uint8 codes with the channels last, as its ops hand it to a device.
#pragma once

#include "arithmetic.h"
#include "jobs/convolution.h"

namespace qonnx {

// The grids on both sides of an average, with onnxruntime's arithmetic.
struct Average {
  float x_scale, y_scale;
  int32_t x_zero, y_zero;

  QONNX_INLINE float Real(uint8_t code) const { return float(code - x_zero) * x_scale; }
  // A window's real values are summed in float, row by row.
  QONNX_INLINE uint8_t OfWindow(float sum, int count) const {
    return RoundToCode(sum / float(count) / y_scale + float(y_zero), 0);
  }
  // A whole image's codes are summed as integers.
  QONNX_INLINE uint8_t OfImage(uint32_t sum, uint32_t pixels) const {
    const auto centred = static_cast<int32_t>(sum - pixels * x_zero);
    return RoundToCode(float(centred) * (x_scale / (y_scale * float(pixels))), y_zero);
  }
};

struct WindowPoolJob {
  Images images;
  size_t channels;
  Window vertical, horizontal;
  // Otherwise it takes the maximum.
  bool is_average;
  bool counts_padding;
  Average average;
  uint8_t* y;
};

// To codes by Average::OfImage, or to the float mean of the real values, summed pixel by pixel.
template <typename Output>
struct ImagePoolJob {
  const uint8_t* x;
  size_t images, pixels, channels;
  Average average;
  Output* y;
};

}  // namespace qonnx
