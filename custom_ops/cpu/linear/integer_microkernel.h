// Tiles of codes times a panel of weights.
#pragma once

#include "cpu/linear/epilogue.h"
#include "cpu/linear/narrow_tile.h"
#include "cpu/linear/plain_tile.h"

namespace qonnx::cpu {
namespace {

using Tile = std::conditional_t<Isa::kQuadsSaturate, NarrowTile<Isa>, PlainTile>;

// From a tile's sums to its products, or to whole sums if those are the result.
template <size_t kRows>
QONNX_INLINE void Scale(const IntegerBlock& block, const uint8_t* tile, const uint32_t* sums,
                        bool keeps_sums, float* products) {
  const uint32_t* x_sums = reinterpret_cast<const TileHeader*>(tile)->sums;
  for (size_t c = 0; c < kPanel; c += kWidth) {
    Words offset = Whole<Words>(block.offset + c);
    if constexpr (!Tile::kIsCentred) {
      offset -= Whole<Words>(block.w_sums + c) * static_cast<uint32_t>(block.x_zero - 128);
    }
    const F scale = Whole<F>(block.scale + c) * F(block.x_scale);
    const int32_t* w_zero = block.w_zero;
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      Words sum = Whole<Words>(sums + r * kPanel + c) + offset;
      if (w_zero) sum -= Whole<Words>(w_zero + c) * x_sums[r];
      float* product = products + r * kPanel + c;
      keeps_sums ? StoreWhole(product, sum)
                 : StoreWhole(product, Isa::ToFloats(As<I>(sum)) * scale);
    }
  }
}

inline void MultiplyIntegers(const IntegerBlock& block, const Epilogue& epilogue) {
  // The epilogue's loops are too short for a single tile.
  constexpr size_t kBatchRows = 24;
  alignas(64) uint32_t sums[kTileRows * kPanel];
  alignas(64) float products[kBatchRows * kPanel];
  const size_t rows = epilogue.rows, quads = block.weights.quads, tile_bytes = Tile::Size(quads);
  // Whole tiles each fetch a part of the next panel. A smaller one alone keeps ahead of itself.
  const size_t whole = rows / kTileRows, pace = whole ? (2 * kQuadBytes + whole - 1) / whole : 0;
  Prefetcher ahead{block.weights.bytes + quads * kQuadBytes, Least(pace, 64)};
  const uint8_t* tile = block.tiles;
  for (size_t batch = 0; batch < rows; batch += kBatchRows) {
    const size_t batch_rows = Least(kBatchRows, rows - batch);
    for (size_t first = 0; first < batch_rows; first += kTileRows, tile += tile_bytes) {
      WithConstant<kTileRows>(batch_rows - first, [&](auto count) QONNX_LAMBDA {
        constexpr size_t kRows = decltype(count)::value;
        if constexpr (kRows < kTileRows)
          ahead = {block.weights.bytes + kStreamAhead, 2 * kQuadBytes};
        PrefetchRows(epilogue, batch + first, kRows);
        Tile::template Sum<kRows>(tile, block, ahead, sums);
        Scale<kRows>(block, tile, sums, epilogue.result == Result::kSums,
                     products + first * kPanel);
      });
      ahead.next += quads / 2 * ahead.pace;
    }
    Finish(epilogue, products, batch, batch_rows);
  }
}

}  // namespace
}  // namespace qonnx::cpu
