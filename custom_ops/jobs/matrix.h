// The constant side of a quantized matrix product, as an op hands it to a device.
// The arrays outlive whatever is built from them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qonnx {

// int8 weights. Each output channel has `taps` of them for each input channel: the positions of a
// convolution's kernel, or one for a plain matrix.
struct WeightMatrix {
  const int8_t* data;
  int zero;
  size_t outputs, inputs, taps;
  // For ONNX's Conv they are Depth() and 1. For its MatMul they are 1 and `outputs`.
  size_t output_stride, depth_stride;

  size_t Depth() const { return inputs * taps; }
  // Less the zero point. `k` is input * taps + tap.
  int At(size_t output, size_t k) const {
    return data[output * output_stride + k * depth_stride] - zero;
  }
};

// A block of codes with one scale is multiplied in runs of at most this many.
inline constexpr size_t kLongestRun = 32;

// From the int32 accumulator, the sum of (x - x_zero) * weight, to a result. The arrays hold one
// value for each output channel.
struct OutputStage {
  uint8_t x_zero;
  const float* scale;
  // For codes: rint(float(sum + bias) * scale) + y_zero.
  const int32_t* bias;
  int32_t y_zero;
  // For floats: float(sum) * scale + float_bias.
  const float* float_bias;
};

}  // namespace qonnx
