// Multiplies the rows of a block with its panel of weights, tile by tile.
#pragma once

#include "cpu/gemm/requantizer.h"
#include "cpu/gemm/tile.h"

namespace qonnx::cpu {
namespace {

template <typename On, Packing kPacking, size_t kVectors>
class GemmMicrokernel {
  static constexpr size_t kFitting = kTileSums<On, kPacking> / kVectors;
  static constexpr size_t kMostRows = kFitting < 8 ? kFitting : 8;

 public:
  static __attribute__((noinline)) void Run(const GemmBlock& block) {
    const GemmRows& rows = block.rows;
    const size_t tiles = (rows.count + kMostRows - 1) / kMostRows;
    const size_t steps = rows.runs_down * rows.runs_across * rows.run_bytes / 4;
    const size_t size = steps * kVectors * sizeof(I);
    Position at{0, 0, 0, rows.per_line, StreamOf(block, kMostRows, kVectors, size)};
    // A tile of few rows waits for its own sums, so rather make some tiles one row short.
    const size_t missing = tiles * kMostRows - rows.count;
    const size_t short_tiles = missing <= tiles ? missing : 0;
    Tiles<kMostRows>(block, at, rows.count - short_tiles * (kMostRows - 1));
    Tiles<kMostRows - 1>(block, at, rows.count);
    if constexpr (kMostRows > 5) Tiles<4>(block, at, rows.count);
    Tiles<2>(block, at, rows.count);
    Tiles<1>(block, at, rows.count);
  }

 private:
  struct Position {
    size_t x, line, row, left_in_line;
    WeightStream weights;
  };

  template <size_t kRows>
  static QONNX_INLINE void Tiles(const GemmBlock& block, Position& at, size_t end) {
    const GemmRows& rows = block.rows;
    for (; at.row + kRows <= end; at.row += kRows) {
      const uint8_t* starts[kRows];
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        starts[r] = rows.first + at.x, at.x += rows.step;
        if (--at.left_in_line == 0)
          at.x = at.line += rows.line_step, at.left_in_line = rows.per_line;
      }
      Tile<On, kPacking, kRows, kVectors> tile(block);
      WeightStream weights = at.weights;
      size_t down = 0, across = 0;
      do {
        tile.AddRun(starts, down * rows.down_step + across * rows.across_step, weights);
        if (++across == rows.runs_across) across = 0, ++down;
      } while (down != rows.runs_down);
      at.weights.ahead = weights.ahead;
      StoreTile(tile.Sums(), block.results, at.row);
    }
  }
};

template <Packing kPacking, typename On = Isa>
void Multiply(const GemmBlock& block) {
  WithConstant<Isa::kTileVectors>(
      (block.results.channels + kWidth - 1) / kWidth,
      [&](auto vectors) { GemmMicrokernel<On, kPacking, vectors>::Run(block); });
}

}  // namespace
}  // namespace qonnx::cpu
