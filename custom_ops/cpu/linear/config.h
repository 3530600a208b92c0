// The microkernels around the GEMM for rows times a constant matrix, and those for weights in
// groups. Each call computes one panel of channels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/gemm/config.h"
#include "jobs/matrix.h"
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

// The epilogue's loops are too short for a single tile, so it takes this many rows.
constexpr size_t kBatchRows = 24;

// float(sum((x - x_zero) * (weights - w_zero)) + offset) * (scale * x_scale)
struct IntegerBlock {
  void (*multiply)(const GemmBlock&);
  // For the first batch of rows. The next one starts so many bytes later.
  GemmBlock gemm;
  size_t batch_step;
  // What the GEMM has not taken off the codes yet.
  int32_t x_zero;
  float x_scale;
  // For each row, sum(x - x_zero). It is null if each `w_zero` is 0.
  const uint32_t* x_sums;
  // For each channel.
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
  // For each four rows, a quad for each of the panel's channels.
  const uint8_t* weights;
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

struct Run {
  // That of its block.
  float step;
  // The sum of its codes, negated.
  int32_t less_sum;
};

// sum(codes * step * ((weights - zero) * scale)), with the weights as in a GroupedBlock.
struct BlockProduct {
  const int8_t* codes;
  const Run* runs;
  // Whole blocks, of 2^block_bits each.
  size_t depth, block_bits;
  const uint8_t* weights;
  // For each block, a whole panel of each. Without `zero`, it is the middle code.
  const float* scale;
  const uint8_t* zero;
};

// onnxruntime's float GEMM starts a new sum after this many products.
inline constexpr size_t kFloatDepth = 128;

struct LinearConfig {
  void (*integers)(const IntegerBlock&, const Epilogue&);

  // These are for 4 bits, and for 8.
  using Grouped = void (*)(const GroupedBlock&, const Epilogue&);
  Grouped by_floats[2], by_digits[2], one_row_in_order[2], one_row_in_lanes[2];
  // Up to this many rows, `by_digits` is the faster.
  size_t most_digit_rows;
  void (*to_fixed_point)(const float* x, size_t depth, size_t group, const FixedPointRow&);

  void (*by_blocks[2])(const BlockProduct&, const Epilogue&);
  void (*round_in_blocks)(const float* x, size_t depth, size_t block, int8_t* codes, Run* runs);
  // y = silu(x) * factors
  void (*gate)(const float* x, const float* factors, size_t size, float* y);
};

}  // namespace qonnx::cpu
