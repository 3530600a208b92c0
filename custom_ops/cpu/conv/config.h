// The microkernels that convolution needs beside the GEMM's, for one instruction set.
#pragma once

#include "cpu/gemm/config.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {

// One axis of a depthwise block. It has no dilation: the step, in bytes, takes care of that.
struct DepthwiseAxis {
  size_t kernel, stride, outputs;
  // So many positions are padding, the next `inside` are in the image, and the rest padding again.
  size_t before, inside;
  size_t x_step;
};

constexpr size_t kDepthwiseVectors = 2;

// Some output pixels, for a few vectors of channels.
struct DepthwiseBlock {
  // The first pixel that is inside, and the end of what may be read.
  const uint8_t *x, *x_end;
  uint8_t x_zero;
  DepthwiseAxis down, across;
  // From one row of the results to the next.
  size_t y_step;
  // For each row of the kernel, for each group of as many taps as fit a lane, for each vector.
  const int32_t* weights;
  // Room for `down.kernel` input rows, with one vector for each position and vector of channels.
  int32_t* ring;
  Results results;
};

// The taps of one window that lie inside the image, and the place that the first of them reads.
struct Taps {
  size_t first, count, input;
};

// Static, since each instruction set compiles its own.
static inline Taps TapsInside(const Window& window, const Extent& extent, size_t output) {
  const size_t start = output * window.stride;
  const auto taps_below = [&](size_t padded) {
    const size_t distance = padded > start ? padded - start : 0;
    const size_t taps =
        window.dilation == 1 ? distance : (distance + window.dilation - 1) / window.dilation;
    return taps < window.kernel ? taps : window.kernel;
  };
  const size_t first = taps_below(extent.before),
               count = taps_below(extent.before + extent.input) - first;
  return {first, count, count ? start + first * window.dilation - extent.before : 0};
}

struct FloatDepthwiseRow {
  // These two start at the first line of the windows that is inside the image.
  const float *x, *weights;
  const float* bias;
  float* y;
  size_t channels, lines, line_step;
  Window window;
  Extent columns;
};

// Padded rows, to be cut into overlapping tiles and transformed. Sizes are in bytes.
struct WinogradInput {
  const uint8_t* x;
  size_t pixel_bytes, line_bytes;
  size_t first_tile, tiles, tiles_across;
  // For bytes: what is added to the differences, so that none is negative.
  uint8_t offset;
  // For each position of a tile, a plane with one pixel for each tile.
  uint8_t* planes;
  size_t plane_bytes;
};

// The products of some tiles with one panel, laid out as the planes above.
struct WinogradOutput {
  const int32_t* planes;
  size_t plane_size, tile_size;
  size_t first_tile, tiles, tiles_across;
  // The last tiles may reach beyond these.
  size_t rows, columns;
  Results results;
};

// F(2x2, 3x3) on bytes, and it and F(4x4, 3x3) on int16.
enum WinogradForm { kTwoOnBytes, kTwo, kFour, kWinogradForms };

struct ConvConfig {
  // By Packing. That for kQuads is null unless the instruction exists and never saturates.
  void (*depthwise[2])(const DepthwiseBlock&);
  size_t depthwise_vectors[2] = {kDepthwiseVectors, kDepthwiseVectors};
  void (*float_depthwise)(const FloatDepthwiseRow&);
  void (*winograd_input[kWinogradForms])(const WinogradInput&);
  void (*winograd_output[kWinogradForms])(const WinogradOutput&);
  // From planes to pixels with the channels last.
  void (*interleave)(const uint8_t* x, size_t plane, size_t pixels, size_t channels, uint8_t* y);
  void (*widen)(const uint8_t* x, size_t count, int16_t* y);
  // From sums with the channels last to planes of sum * scale + bias.
  void (*to_planes)(const Results&, const float* bias, size_t pixels, float* y, size_t plane);
  // The same to pixels, which are `stride` apart.
  void (*to_pixels)(const Results&, const float* bias, size_t pixels, float* y, size_t stride);
  // All but the table.
  void (*float_steps)(const FloatSteps&, const float* x, size_t pixels, size_t channels,
                      uint8_t* y);
};

}  // namespace qonnx::cpu
