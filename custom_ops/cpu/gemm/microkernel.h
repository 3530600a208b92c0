// The GEMM's inner loop: a tile of rows by vectors of output channels stays in registers.
#pragma once

#include <cstring>

#include "cpu/gemm/requantizer.h"

namespace qonnx::cpu {

template <typename Isa, Packing kPacking, typename Output>
class GemmMicrokernel {
  using I = typename Isa::I;
  static constexpr size_t kWidth = Isa::kWidth;
  static constexpr size_t kParts = kPacking == kPairs ? 2 : 1;

 public:
  template <size_t kVectors = Isa::kTileVectors>
  static void Run(const GemmBlock& block) {
    if constexpr (kVectors > 1) {
      if (block.channels <= (kVectors - 1) * kWidth) return Run<kVectors - 1>(block);
    }
    constexpr size_t kRows = Isa::TileRows(kVectors, kPacking);
    size_t row = 0;
    for (; row + kRows <= block.row_count; row += kRows) Tile<kRows, kVectors>(block, row);
    for (; row + 2 <= block.row_count; row += 2) Tile<2, kVectors>(block, row);
    if (row < block.row_count) Tile<1, kVectors>(block, row);
  }

 private:
  static QONNX_INLINE I Accumulate(I sums, I codes, const int32_t* weights) {
    if constexpr (kPacking == kQuads) {
      return Isa::AddQuads(sums, codes, Isa::LoadInts(weights));
    } else {
      sums = Isa::AddPairs(sums, Isa::EvenBytes(codes), Isa::LoadInts(weights));
      return Isa::AddPairs(sums, Isa::OddBytes(codes), Isa::LoadInts(weights + kWidth));
    }
  }

  template <size_t kRows, size_t kVectors>
  static QONNX_INLINE void Tile(const GemmBlock& block, size_t row) {
    const uint8_t* rows[kRows];
    I sums[kRows][kVectors];
    const int32_t* bias = block.requantization.bias + block.first_channel;
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      rows[r] = block.rows[row + r];
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        sums[r][v] = Isa::LoadInts(bias + v * kWidth);
      }
    }
    const int32_t* weights = block.weights;
    const size_t* run = block.run_starts;
    do {
      size_t at = *run;
      const size_t end = at + block.run_bytes;
      do {
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          int32_t four;
          std::memcpy(&four, rows[r] + at, sizeof four);
          const I codes = Isa::Repeat(four);
          QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
            sums[r][v] = Accumulate(sums[r][v], codes, weights + v * kParts * kWidth);
          }
        }
        weights += kVectors * kParts * kWidth;
      } while ((at += 4) != end);
    } while (++run != block.run_starts + block.runs);

    const size_t stride = block.y_stride, last = block.channels - (kVectors - 1) * kWidth;
    const size_t first = block.first_channel;
    const Requantization requantization = block.requantization;
    Output* y = static_cast<Output*>(block.y) + row * stride;
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      const Requantizer<Isa, Output> requantizer(requantization, first + v * kWidth);
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        requantizer.Store(y + r * stride + v * kWidth, sums[r][v],
                          v + 1 < kVectors ? kWidth : last);
      }
    }
  }
};

}  // namespace qonnx::cpu
