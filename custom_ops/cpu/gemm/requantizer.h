// From a tile of int32 sums, pixels by vectors of channels, to what Results asks for.
#pragma once

#include "cpu/gemm/config.h"
#include "cpu/isa/bytes.h"

namespace qonnx::cpu {
namespace {

// Then it is quicker to limit the bytes than four times as many floats.
constexpr bool kRoundSaturates = kCompiledTarget == Target::kNeon;

// Out of line, since most layers never need it.
[[maybe_unused]] __attribute__((noinline)) void StorePartOfTile(const I* tile, size_t tile_stride,
                                                                size_t pixels, size_t channels,
                                                                uint8_t* y, size_t stride) {
  for (size_t i = 0; i < pixels; ++i) {
    CopyShort(y + i * stride, reinterpret_cast<const uint8_t*>(tile) + i * tile_stride, channels);
  }
}

// Stores the first `pixels` of the tile from `first` on. The sums include the bias.
template <size_t kPixels, size_t kVectors>
QONNX_INLINE void StoreTile(const I (&sums)[kPixels][kVectors], const Results& to, size_t first,
                            size_t pixels = kPixels) {
  const size_t stride = to.stride;
  if (int32_t* const y = to.sums) {
    QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        if (i < pixels) Isa::StoreInts(y + (first + i) * stride + v * kWidth, sums[i][v]);
      }
    }
    return;
  }
  // Four vectors of sums make one of codes, which then holds one pixel, two or four.
  constexpr size_t kSlots = kVectors == 3 ? 4 : kVectors, kTogether = 4 / kSlots;
  constexpr size_t kPacks = (kPixels + kTogether - 1) / kTogether;
  I packs[kPacks];
  I whole[kPixels][kVectors];
  QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) whole[i][v] = sums[i][v];
  }
  if (to.factors) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      const auto factor = Whole<Words>(to.factors + v * kWidth);
      const auto bias = Whole<Words>(to.late_bias + v * kWidth);
      QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
        whole[i][v] = As<I>(As<Words>(whole[i][v]) * factor + bias);
      }
    }
  }
  QONNX_UNROLLED for (size_t pack = 0; pack < kPacks; ++pack) {
    const auto code = [&](size_t slot) QONNX_LAMBDA {
      const size_t i = Least(pack * kTogether + slot / kSlots, kPixels - 1);
      const size_t v = Least(slot % kSlots, kVectors - 1);
      const F scaled = Isa::ToFloats(whole[i][v]) * Isa::Load(to.scale + v * kWidth, kWidth);
      if constexpr (kRoundSaturates) return Isa::Round(scaled);
      // Only the upper end needs a limit: what is too low for int32 rounds to its lowest value.
      return Isa::Round(Min(scaled, F(to.limit)));
    };
    const I codes = Isa::PackInOrder(code(0), code(1), code(2), code(3), Isa::Repeat(to.zero_pair));
    Bytes kept = Larger(As<Bytes>(codes), As<Bytes>(Isa::Repeat(to.least_quad)));
    if constexpr (kRoundSaturates) {
      const Bytes most = As<Bytes>(Isa::Repeat(to.most_quad));
      kept = kept < most ? kept : most;
    }
    packs[pack] = As<I>(kept);
  }
  uint8_t* const y = to.codes + first * stride;
  if (to.channels != kVectors * kWidth || pixels != kPixels) {
    I tile[kPacks];
    QONNX_UNROLLED for (size_t pack = 0; pack < kPacks; ++pack) tile[pack] = packs[pack];
    return StorePartOfTile(tile, kSlots * kWidth, pixels, to.channels, y, stride);
  }
  QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
    StoreQuarters<kVectors>(y + i * stride, packs[i / kTogether], i % kTogether * kSlots);
  }
}

}  // namespace
}  // namespace qonnx::cpu
