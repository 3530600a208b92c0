// The microkernels that convolution needs beside the GEMM's, for one instruction set.
#pragma once

#include "cpu/gemm/config.h"

namespace qonnx::cpu {

// One input row of a depthwise convolution, to be spread out such that the vector at each position
// holds as many taps as fit a lane, for one vector of channels.
struct DepthwiseInput {
  const uint8_t* x;
  size_t x_stride;
  // Padding comes before and after the `width` pixels.
  size_t before, width, positions, dilation;
  uint8_t x_zero;
  int32_t* spread;
};

// One output row for one vector of channels.
struct DepthwiseOutput {
  // For each vector of weights, its spread input for the first pixel.
  const int32_t* const* taps;
  const int32_t* weights;
  size_t tap_count, stride, width, first_channel, channels;
  Requantization requantization;
  uint8_t* y;
  size_t y_stride;
};

struct DepthwiseLoops {
  void (*spread)(const DepthwiseInput&);
  void (*convolve)(const DepthwiseOutput&);
};

struct ConvConfig {
  // Channels in one vector.
  size_t lanes;
  // By Packing. Those for kQuads are null unless that instruction exists and never saturates.
  DepthwiseLoops depthwise[2];
  // From three planes to pixels with the channels last.
  void (*interleave)(const uint8_t* x, size_t plane, size_t pixels, uint8_t* y);
};

}  // namespace qonnx::cpu
