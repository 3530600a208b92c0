// The tile for instruction sets that sum products of bytes in 32 bits: rows of `code - 128`.
#pragma once

#include "cpu/linear/tile.h"

namespace qonnx::cpu {
namespace {

struct PlainTile {
  static constexpr bool kIsCentred = false;

  // An odd number of cache lines spreads the rows over the cache.
  static size_t Stride(size_t quads) { return ((4 * quads + 63) / 64 | 1) * 64; }
  static size_t Size(size_t quads) { return sizeof(TileHeader) + kTileRows * Stride(quads); }

  static void Pack(const CodeRows& rows, uint8_t* tile) {
    const CodeRows x = rows;  // A local copy cannot alias the tile.
    for (size_t r = 0; r < x.rows; ++r) {
      uint8_t* to = tile + sizeof(TileHeader) + r * Stride(x.quads);
      I sums = Isa::Repeat(0);
      for (size_t k = 0; k < 4 * x.quads; k += sizeof(I)) {
        const I codes = k < x.depth
                            ? Isa::LoadBytes(x.x + r * x.depth + k, Least(sizeof(I), x.depth - k))
                            : Isa::Repeat(0);
        sums = AddProducts<kQuads>(sums, codes, Isa::Repeat(0x01010101));
        StoreWhole(to + k, As<Words>(codes) ^ 0x80808080);
      }
      uint32_t sum = 0 - static_cast<uint32_t>(x.depth * x.zero);
      for (size_t lane = 0; lane < kWidth; ++lane) sum += As<Words>(sums)[lane];
      reinterpret_cast<TileHeader*>(tile)->sums[r] = sum;
    }
  }

  template <size_t kRows>
  __attribute__((noinline)) static void Sum(const uint8_t* tile, const IntegerBlock& block,
                                            Prefetcher ahead, uint32_t* result) {
    const size_t quads = block.weights.quads, stride = Stride(quads);
    // The stored weights are too large by the radius. The padding counts as the code 0.
    const auto to_centre = static_cast<uint32_t>(block.depth * block.x_zero - 4 * quads * 128);
    I sums[kRows][kPanelVectors];
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const uint32_t sum = reinterpret_cast<const TileHeader*>(tile)->sums[r] + to_centre;
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = Isa::Repeat(static_cast<int32_t>(0 - sum * block.radius));
      }
    }
    const uint8_t *x = tile + sizeof(TileHeader), *end = x + 4 * quads;
    const uint8_t* weights = block.weights.bytes;
    do {
      ahead.Step<kRows>();
      QONNX_UNROLLED for (size_t quad = 0; quad < 2; ++quad, x += 4, weights += kQuadBytes) {
        I w[kPanelVectors];
        QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
          w[v] = Whole<I>(weights + v * sizeof(I));
        }
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          const I codes = RepeatQuad(x + r * stride);
          QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
            sums[r][v] = AddProducts<kQuads>(sums[r][v], w[v], codes);
          }
        }
      }
    } while (x != end);
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        StoreWhole(result + r * kPanel + v * kWidth, sums[r][v]);
      }
    }
  }
};

}  // namespace
}  // namespace qonnx::cpu
