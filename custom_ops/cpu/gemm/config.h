// The GEMM microkernels of one instruction set. Each runs on one thread, and allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/isa/packing.h"

namespace qonnx::cpu {

// What becomes of the sums of one panel of channels. The arrays start at its first channel, and
// are padded to whole vectors.
struct Results {
  const int32_t* bias;
  // Unless they are null, a sum that becomes a code is first made sum * factor + late_bias.
  const int32_t *factors, *late_bias;
  const float* scale;
  // The largest code less the zero point, that zero point twice, and each end's code four times.
  float limit;
  int32_t zero_pair, least_quad, most_quad;
  size_t channels;
  // From one pixel to the next.
  size_t stride;
  uint8_t* codes;
  // If not null, it gets the sums themselves, in whole vectors.
  int32_t* sums;
};

// The input of a GEMM, read in place: a row is a convolution's window. Steps are in bytes.
struct GemmRows {
  const uint8_t* first;
  size_t count, step;
  // Each `per_line` rows make a line, and the next line starts so much later.
  size_t per_line, line_step;
  // A row is a grid of runs, each of which is read in steps of 4 bytes.
  size_t runs_down, down_step, runs_across, across_step, run_bytes;
};

// One call of a microkernel: some rows, times one panel of the weights.
struct GemmBlock {
  GemmRows rows;
  // For each step of a row, a vector for each vector of channels.
  const int32_t* weights;
  // For kShortQuads, how much of a run may be summed in int16.
  size_t short_bytes;
  Results results;
  // Rows that other calls multiply with this panel. All of them share in fetching the next one.
  size_t earlier_rows = 0, later_rows = 0;
};

// Up to kNarrowRows rows of codes, to be packed for the narrow tile.
struct NarrowRows {
  const uint8_t* x;
  size_t rows, depth;
  // Of the weights. It is even.
  size_t steps;
  int32_t zero;
  // No weight is larger in size, and each is stored as the unsigned byte `weight + radius`.
  int32_t radius;
};

constexpr size_t kNarrowRows = 6;

// One call of the lookup tile: some rows, times up to kLookupStrips vectors of bytes of channels.
struct LookupBlock {
  // A step of a row is two bytes, with the place of its table.
  GemmRows rows;
  // For each step, a byte for each channel with the place of its sum in that table.
  const uint8_t* weights;
  const int8_t* tables;
  // For each channel: sum = (looked up + offset) * factor + bias.
  const int32_t *factors, *offsets;
  // How much of a run may be summed in one byte.
  size_t round_bytes;
  Results results;
};

constexpr size_t kLookupStrips = 2;

struct GemmConfig {
  // Channels in one vector, and the most vectors in a panel.
  size_t lanes, panel_vectors;
  bool quads_saturate;
  // How many steps' quads of one channel stand side by side.
  size_t quads_together;
  // kQuads multiplies each code less 128. So each run of weights has one more step, which holds
  // 128 times their sums.
  bool flips_codes;
  // Without that instruction, quads take as long as pairs.
  bool has_quads;
  // By Packing. kPairs takes rows of int16, and kShortQuads is null unless quads saturate.
  void (*multiply[3])(const GemmBlock&);
  // Only where quads saturate. It reads packed tiles, `rows.step` apart, and whole panels. It gives
  // the sums of `code - zero`, without a bias.
  void (*multiply_narrow)(const GemmBlock&);
  size_t (*narrow_bytes)(size_t steps);
  void (*pack_narrow)(const NarrowRows&, uint8_t* tile);
  // By Packing, the time of one step on one vector, in simple instructions.
  float step_cost[3];
  // Null without a byte shuffle. The cost is that of one step on a vector of bytes.
  void (*look_up)(const LookupBlock&);
  float lookup_cost;
  // From steps of four codes up to 3, or of two, to the places of their tables.
  void (*choose_tables[2])(const uint8_t* x, size_t steps, uint16_t* places);
  // It gives up with 255 once a code is above `limit`.
  uint8_t (*largest_code)(const uint8_t* x, size_t count, uint8_t limit);
};

}  // namespace qonnx::cpu
