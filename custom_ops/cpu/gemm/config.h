// The GEMM microkernels of one instruction set. Each runs on one thread, and allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/isa/packing.h"

namespace qonnx::cpu {

// One value for each output channel, padded to whole vectors.
struct Requantization {
  const int32_t* bias;
  const float* scale;
  // For a float result.
  const float* float_bias;
  int32_t y_zero;
};

// One call of a microkernel: some rows of the input, times one panel of the weights.
struct GemmBlock {
  // Where each row starts.
  const uint8_t* const* rows;
  size_t row_count;
  // A row is these runs of `run_bytes` each, a multiple of 4.
  const size_t* run_starts;
  size_t runs, run_bytes;
  // For each 4 bytes of a row, for each vector of channels: one vector, or two for kPairs.
  const int32_t* weights;
  size_t first_channel, channels;
  Requantization requantization;
  // The first channel of the first row, as uint8 or float.
  void* y;
  size_t y_stride;
};

struct GemmConfig {
  // Channels in one vector, and the most vectors in a panel.
  size_t lanes, panel_vectors;
  bool quads_saturate;
  // By Packing. Those for kQuads are null where there is no such instruction.
  void (*to_codes[2])(const GemmBlock&);
  void (*to_floats[2])(const GemmBlock&);
  uint8_t (*largest_code)(const uint8_t* x, size_t count);
};

}  // namespace qonnx::cpu
