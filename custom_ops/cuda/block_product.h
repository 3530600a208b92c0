// Rows that are rounded to int8 in blocks, times codes with a scale for the same blocks. Each run
// of a block is summed in integers, and the runs are added in the CPU's order, so the bits are its
// own.
//
// A block of threads rounds kDepth values of kRows rows at a time, and each thread has one channel.
#pragma once

#include "cuda/geometry.h"
#include "cuda/kernels.h"

namespace qonnx::cuda {

struct BlockJob {
  static constexpr unsigned kRows = 8, kChannels = 128;

  const float* x;
  float* y;
  uint32_t rows, depth, channels;
  // Powers of two.
  uint32_t block, run;
  Divisor channel_tiles;
  // [quad][channel]: four rows of the matrix in a word, or eight if they have four bits.
  const uint32_t* weights;
  bool has_nibbles;
  // [block][channel]
  const float* scale;
  const uint8_t* zero;
  const float* bias;
};

template <>
class KernelFor<BlockJob> {
  static constexpr unsigned kRows = BlockJob::kRows, kDepth = 256, kMostRuns = kDepth / 16;

 public:
  static constexpr unsigned kThreads = BlockJob::kChannels, kLeastResidentBlocks = 1;
  static_assert(kThreads == kRows * kMostRuns, "a thread rounds one run");

  struct Memory {
    uint32_t quads[kRows][kDepth / 4];
    float steps[kRows][kMostRuns];
    int32_t sums[kRows][kMostRuns];
  };

  static QONNX_INLINE void Run(const BlockJob& job, const Thread& thread, Memory& memory) {
    const auto tile = job.channel_tiles.Divide(thread.block);
    const uint32_t first_row = tile.quotient * kRows;
    const uint32_t channel = tile.remainder * kThreads + thread.in_block;
    float totals[kRows] = {};
    QONNX_NOT_UNROLLED for (uint32_t first = 0; first < job.depth; first += kDepth) {
      Round(job, first_row, first, thread.in_block / kMostRuns, thread.in_block % kMostRuns,
            memory);
      Barrier();
      if (channel < job.channels) Multiply(job, first, channel, memory, totals);
      Barrier();
    }
    QONNX_UNROLLED for (unsigned r = 0; r < kRows; ++r) {
      if (channel < job.channels && first_row + r < job.rows) {
        job.y[size_t{first_row + r} * job.channels + channel] = totals[r] + job.bias[channel];
      }
    }
  }

 private:
  static QONNX_INLINE void Round(const BlockJob& job, uint32_t first_row, uint32_t first,
                                 unsigned r, unsigned run, Memory& memory) {
    if (run * job.run >= kDepth) return;
    const auto value = [&](uint32_t k) {
      const bool is_inside = k < job.depth && first_row + r < job.rows;
      return is_inside ? job.x[size_t{first_row + r} * job.depth + k] : 0.0f;
    };
    const uint32_t start = first + run * job.run, block_start = start & ~(job.block - 1);
    float peak = 1e-30f;
    for (uint32_t i = 0; i < job.block; ++i) peak = Max(fabsf(value(block_start + i)), peak);
    const float inverse = 127 / peak;
    // A NaN or an infinity makes the step NaN, and with it the results.
    float step = peak / 127;
    int32_t sum = 0;
    for (uint32_t k = start; k < start + job.run; k += 4) {
      uint32_t quad = 0;
      QONNX_UNROLLED for (int i = 0; i < 4; ++i) {
        const float x = value(k + i);
        const int code = RoundToCode(x * inverse, 127, 254) - 127;
        step += x - x, sum += code, quad |= uint32_t{uint8_t(code)} << 8 * i;
      }
      memory.quads[r][(k - first) / 4] = quad;
    }
    memory.steps[r][run] = step, memory.sums[r][run] = sum;
  }

  static QONNX_INLINE void Multiply(const BlockJob& job, uint32_t first, uint32_t channel,
                                    const Memory& memory, float (&totals)[kRows]) {
    const uint32_t end = first + kDepth < job.depth ? first + kDepth : job.depth;
    for (uint32_t start = first, run = 0; start < end; start += job.run, ++run) {
      const size_t at = size_t{start / job.block} * job.channels + channel;
      int32_t sums[kRows];
      QONNX_UNROLLED for (unsigned r = 0; r < kRows; ++r) {
        sums[r] = -memory.sums[r][run] * job.zero[at];
      }
      for (uint32_t quad = start / 4; quad < (start + job.run) / 4; ++quad) {
        uint32_t weights = job.weights[size_t{quad >> job.has_nibbles} * job.channels + channel];
        if (job.has_nibbles) weights = weights >> quad % 2 * 4 & 0x0f0f0f0f;
        QONNX_UNROLLED for (unsigned r = 0; r < kRows; ++r) {
          sums[r] = AddQuad(sums[r], weights, memory.quads[r][quad - first / 4]);
        }
      }
      QONNX_UNROLLED for (unsigned r = 0; r < kRows; ++r) {
        totals[r] = Fma(float(sums[r]), job.scale[at] * memory.steps[r][run], totals[r]);
      }
    }
  }
};

}  // namespace qonnx::cuda
