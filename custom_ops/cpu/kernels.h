// The loops that one instruction set provides. Each runs on one thread, and allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "jobs.h"

namespace qonnx::cpu {

// How a 32-bit lane holds the weights of a convolution, and the codes that they meet.
enum Packing {
  // Four bytes. Without VNNI, x86 adds neighbouring products in int16, which can saturate.
  kQuads,
  // Two 16-bit values: always exact, and it holds weights less their zero point.
  kPairs,
};

// One value for each output channel, padded to whole vectors.
struct Requantization {
  const int32_t* bias;
  const float* scale;
  // For a float result.
  const float* float_bias;
  int32_t y_zero;
};

// Some output channels of a dense convolution, for some pixels.
struct DenseBlock {
  // Where the window of each pixel starts.
  const uint8_t* const* windows;
  size_t pixels;
  // A window is these runs of `run_bytes` each, a multiple of 4.
  const size_t* run_starts;
  size_t runs, run_bytes;
  // For each 4 bytes of the window, for each vector of channels: one vector, or two for kPairs.
  const int32_t* weights;
  size_t first_channel, channels;
  Requantization requantization;
  // The first channel of the first pixel, as uint8 or float.
  void* y;
  size_t y_stride;
};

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

using FloatLoop = void(const float* x, float* y, size_t count);
// The parameters hold one value for the whole run, or one for each element if `per_element`.
template <typename Output>
using PactLoop = void(const float* x, Output* y, size_t count, const PactParameters&,
                      bool per_element);
using TableLoop = void(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table);
template <typename Parameters>
using CodeLoop = void(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count,
                      const Parameters&);

struct ConvolutionLoops {
  void (*dense)(const DenseBlock&);
  void (*dense_to_floats)(const DenseBlock&);
  void (*spread)(const DepthwiseInput&);
  void (*depthwise)(const DepthwiseOutput&);
};

struct Kernels {
  const char* name;
  FloatLoop* hard_sigmoid;
  FloatLoop* hard_swish;
  PactLoop<float>* pact;
  PactLoop<uint8_t>* pact_codes;
  void (*scaled_codes)(const float* x, const float* factors, uint8_t* y, size_t count, float step,
                       int32_t zero);

  TableLoop* table;
  void (*clamp)(const uint8_t* x, uint8_t* y, size_t count, uint8_t least, uint8_t most);
  uint8_t (*largest)(const uint8_t* x, size_t count);
  CodeLoop<Product>* multiply;
  CodeLoop<Sum>* add;
  // For each channel, the sum of its codes' real values, taken pixel by pixel.
  void (*sum_pixels)(const uint8_t* x, size_t pixels, size_t stride, size_t channels, float zero,
                     float scale, float* sums);
  // From three planes to pixels.
  void (*interleave)(const uint8_t* x, size_t plane, size_t pixels, uint8_t* y);

  // Channels in one vector, and the most vectors that a DenseBlock may have.
  size_t lanes, dense_vectors;
  bool quads_saturate;
  // By Packing. Those for kQuads are null where there is no such instruction.
  ConvolutionLoops convolution[2];
};

// Call one only on a CPU that has its instructions.
Kernels PortableKernels();
Kernels NeonKernels();
Kernels Avx2Kernels();
Kernels AvxVnniKernels();
Kernels Avx512Kernels();
Kernels Avx512VnniKernels();
TableLoop Avx2Table, Avx512Table, Avx512VbmiTable;

// The best set for this CPU, or the one that the environment variable QONNX_ISA names.
// Throws if that one is unknown or cannot run here.
Kernels SelectKernels();

}  // namespace qonnx::cpu
