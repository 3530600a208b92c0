// The sums of a tile of rows by vectors of output channels, which stay in registers.
#pragma once

#include "cpu/gemm/config.h"
#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

// Where a tile has got to in its panel's weights.
struct WeightStream {
  const int32_t* next;
  // The tiles of a block take turns at fetching the weights that follow the panel.
  uintptr_t ahead;
  size_t ahead_step;

  QONNX_INLINE void Advance(size_t vectors, bool fetches) {
    next += vectors * kWidth;
    if (!fetches) return;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    ahead += ahead_step;
  }
};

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
            sums[r][v] = On::AddQuads(sums[r][v], codes, w[v]);
          } else {
            sums[r][v] = On::AddShortQuads(sums[r][v], codes, w[v]);
          }
        }
      }
      // Quads of three instructions each are slow enough for the CPU's own prefetcher.
      weights.Advance(kVectors, kPacking != kQuads || !On::kQuadsSaturate);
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
