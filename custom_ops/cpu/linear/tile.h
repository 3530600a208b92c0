// What the two forms of a tile share. A tile is a few rows of codes, packed for the microkernel.
//
// A form has kIsCentred, Size(quads), Pack(rows, tile), and Sum<kRows>(tile, block, ahead, sums).
// That gives sum((x - centre) * weights) for a panel, where the centre is the zero point or 128.
#pragma once

#include "cpu/isa/lanes.h"
#include "cpu/linear/config.h"

namespace qonnx::cpu {
namespace {

constexpr size_t kTileRows = Isa::kHasQuads ? 6 : 4;

// Each tile starts with this. Unsigned, since the sums wrap round as onnxruntime's do.
struct alignas(64) TileHeader {
  // For each row, sum(x - zero).
  uint32_t sums[8];
};

// Weights that are fetched into the second cache while a tile is summed.
struct Prefetcher {
  const uint8_t* next;
  // In bytes for each two quads.
  size_t pace;

  // A tile of few rows is faster than memory, and has to ask for every line.
  template <size_t kRows>
  QONNX_INLINE void Step() {
    constexpr size_t kLines = kRows < kTileRows ? (2 * kQuadBytes + 63) / 64 : 1;
    QONNX_UNROLLED for (size_t i = 0; i < kLines; ++i) __builtin_prefetch(next + 64 * i, 0, 2);
    next += pace;
  }
};

}  // namespace
}  // namespace qonnx::cpu
