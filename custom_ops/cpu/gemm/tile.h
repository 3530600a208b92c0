// The sums of a tile of rows by vectors of output channels, which stay in registers.
#pragma once

#include "cpu/gemm/config.h"
#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

// How far ahead of a few rows their weights are fetched from memory.
constexpr size_t kStreamAhead = 4096;

// Where a tile has got to in its panel's weights.
struct WeightStream {
  const int32_t* next;
  // The tiles of a block take turns at fetching the weights that follow the panel.
  uintptr_t ahead;
  size_t ahead_step;

  QONNX_INLINE void Advance(size_t vectors) { next += vectors * kWidth; }

  // Once for each `vectors` of weights. Few rows are faster than memory, and ask for every line.
  template <size_t kRows>
  QONNX_INLINE void Fetch(size_t vectors) {
    QONNX_UNROLLED for (size_t at = 0; at < (kRows < 6 ? vectors * sizeof(I) : 1); at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
    }
    ahead += ahead_step;
  }
};

// For the first tile of a block, which fetches once for each `vectors` of a panel of `size` bytes.
QONNX_INLINE WeightStream StreamOf(const GemmBlock& block, size_t tile_rows, size_t vectors,
                                   size_t size) {
  const size_t rows = block.earlier_rows + block.rows.count + block.later_rows;
  const size_t tiles = (rows + tile_rows - 1) / tile_rows;
  // Whole tiles each fetch a part of the next panel. A smaller one alone keeps ahead of itself.
  const size_t ahead = rows < tile_rows ? kStreamAhead : size + size * block.earlier_rows / rows;
  return {block.weights, reinterpret_cast<uintptr_t>(block.weights) + ahead,
          (vectors * sizeof(I) + tiles - 1) / tiles};
}

template <typename On, Packing kPacking, size_t kRows, size_t kVectors>
class Tile {
 public:
  QONNX_INLINE explicit Tile(const GemmBlock& block) : block_(block) {
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        sums_[r][v] = On::LoadInts(block.results.bias + v * kWidth);
      }
    }
  }

  QONNX_INLINE void AddRun(const uint8_t* const (&rows)[kRows], size_t at, WeightStream& weights) {
    const size_t end = at + block_.rows.run_bytes;
    if constexpr (kPacking != kShortQuads) {
      AddSteps(sums_, rows, at, end, weights);
    } else {
      for (; at < end; at += block_.short_bytes) {
        I shorts[kRows][kVectors] = {};
        AddSteps(shorts, rows, at, Least(end, at + block_.short_bytes), weights);
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
            sums_[r][v] = On::AddPairs(sums_[r][v], shorts[r][v], On::Repeat(PackPair(1, 1)));
          }
        }
      }
    }
  }

  QONNX_INLINE const auto& Sums() const { return sums_; }

 private:
  static QONNX_INLINE void AddSteps(I (&sums)[kRows][kVectors], const uint8_t* const (&rows)[kRows],
                                    size_t at, size_t end, WeightStream& weights) {
    do {
      I w[kVectors];
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        w[v] = On::LoadInts(weights.next + v * kWidth);
      }
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        const I codes = RepeatQuad(rows[r] + at);
        QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
          if constexpr (kPacking == kPairs) {
            sums[r][v] = On::AddPairs(sums[r][v], codes, w[v]);
          } else if constexpr (kPacking == kQuads) {
            sums[r][v] = AddProducts<kQuads, On>(sums[r][v], codes, w[v]);
          } else {
            sums[r][v] = On::AddShortQuads(sums[r][v], codes, w[v]);
          }
        }
      }
      weights.Advance(kVectors);
      // Quads of three instructions each are slow enough for the CPU's own prefetcher.
      if constexpr (kPacking != kQuads || !On::kQuadsSaturate) weights.Fetch<kRows>(kVectors);
    } while ((at += 4) != end);
  }

  const GemmBlock& block_;
  I sums_[kRows][kVectors];
};

// As many as the registers hold beside the weights, the codes and a product.
template <typename On, Packing kPacking>
constexpr size_t kTileSums = On::kTileVectors > 2                       ? 24
                             : kPacking == kQuads && On::kQuadsSaturate ? 10
                                                                        : 12;

}  // namespace
}  // namespace qonnx::cpu
