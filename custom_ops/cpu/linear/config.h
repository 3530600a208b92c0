// The microkernels for rows times a constant matrix. Each call computes one panel of channels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "jobs/quantizer.h"

namespace qonnx::cpu {

enum class Activation { kNone, kRelu, kGelu, kTanhGelu };
enum class Result { kFloats, kCodes, kSums };

// From a product to a result: quantize(activation(product + bias) + residual). Every pointer is at
// the panel's first channel, and the bias is padded to a whole panel.
struct Epilogue {
  const float* bias;
  Activation activation;
  // May be null.
  const float* residual;
  Result result;
  RowQuantizer quantizer;
  void* y;
  size_t rows, channels, stride;
};

// For each four rows of the matrix, a quad of bytes for each of the panel's channels. The next
// panel follows.
struct WeightPanel {
  const uint8_t* bytes;
  size_t quads;
};

// Up to a tile's rows of codes, and what packing them has to know of the weights.
struct CodeRows {
  const uint8_t* x;
  size_t rows, depth;
  // Of a WeightPanel. It is even.
  size_t quads;
  int32_t zero;
  // No weight is larger in size, and each is stored as the unsigned byte `weight + radius`.
  int32_t radius;
};

// float(sum((x - x_zero) * (weights - w_zero)) + offset) * (scale * x_scale)
struct IntegerBlock {
  // From `pack_tile`, one after the other.
  const uint8_t* tiles;
  size_t depth;
  int32_t x_zero;
  float x_scale;
  WeightPanel weights;
  int32_t radius;
  // For each channel. `w_zero` is null if all are 0.
  const int32_t *w_zero, *w_sums, *offset;
  const float* scale;
};

// A row of floats as 24-bit integers, with a step for each group.
struct FixedPointRow {
  // For each four values, three quads of signed digits, the lowest first.
  int8_t* digits;
  // For each group, its step and the sum of its integers.
  float* groups;
};

// start + sum(x * ((codes - zero) * scale)). With 4 bits, a quad's upper nibbles are the next four
// rows.
struct GroupedBlock {
  const float* x;
  size_t depth, group;
  WeightPanel weights;
  // For each group, a whole panel of each.
  const float* scale;
  const uint8_t* zero;
  // A whole panel.
  const float* start;
  // For `by_digits`: one for each row.
  const FixedPointRow* fixed;
  // For `by_floats`: kFloatDepth + rows times a panel.
  float* scratch;
};

// onnxruntime's float GEMM starts a new sum after this many products.
inline constexpr size_t kFloatDepth = 128;

struct LinearConfig {
  size_t panel;
  // Interleaves four rows, each with room for a panel, and adds `shift` to each byte.
  void (*pack_weights)(const uint8_t* const* rows, uint8_t shift, uint8_t* quads);

  // It divides 12.
  size_t tile_rows;
  size_t (*tile_bytes)(size_t quads);
  void (*pack_tile)(const CodeRows&, uint8_t* tile);
  void (*integers)(const IntegerBlock&, const Epilogue&);

  // These are for 4 bits, and for 8.
  using Grouped = void (*)(const GroupedBlock&, const Epilogue&);
  Grouped by_floats[2], by_digits[2], one_row_in_order[2], one_row_in_lanes[2];
  // Up to this many rows, `by_digits` is the faster.
  size_t most_digit_rows;
  void (*to_fixed_point)(const float* x, size_t depth, size_t group, const FixedPointRow&);
};

}  // namespace qonnx::cpu
