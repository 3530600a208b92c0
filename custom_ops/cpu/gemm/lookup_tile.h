// The GEMM's tile for weights of one or two bits on codes of two. It multiplies nothing: the codes
// of a step choose a table of 16 sums, and a byte shuffle looks up each channel's four bits in it.
#pragma once

#include "cpu/gemm/requantizer.h"

namespace qonnx::cpu {
namespace {

// A strip is as many channels as a vector has bytes.
template <typename On, size_t kStrips>
class LookupMicrokernel {
  // Each row also needs a register for its address.
  static constexpr size_t kRows = On::kTileVectors > 2 || kStrips == 1 ? 6 : 4;

 public:
  static __attribute__((noinline)) void Run(const LookupBlock& block) {
    const GemmRows& rows = block.rows;
    for (size_t row = 0, x = 0, line = 0, left = rows.per_line; row < rows.count; row += kRows) {
      // The last tile repeats its last row.
      const uint8_t* starts[kRows];
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        starts[r] = rows.first + x;
        if (row + r + 1 >= rows.count) continue;
        x += rows.step;
        if (--left == 0) x = line += rows.line_step, left = rows.per_line;
      }
      Totals totals[kStrips][kRows] = {};
      const uint8_t* weights = block.weights;
      size_t rounds = 0;
      for (size_t down = 0; down < rows.runs_down; ++down) {
        for (size_t across = 0; across < rows.runs_across; ++across) {
          size_t at = down * rows.down_step + across * rows.across_step;
          for (const size_t end = at + rows.run_bytes; at < end;
               at += block.round_bytes, ++rounds) {
            AddRound(block.tables, starts, at, Least(end, at + block.round_bytes), weights, totals);
          }
        }
      }
      for (size_t strip = 0; strip < kStrips; ++strip) {
        Store(block, totals[strip], rounds, strip * kBytes, row);
      }
    }
  }

 private:
  // Of the bytes of each round, which start at 128: the sum of whole words, and of upper bytes.
  struct Totals {
    UnsignedShorts words, upper;
  };

  static QONNX_INLINE void AddRound(const int8_t* tables, const uint8_t* const (&rows)[kRows],
                                    size_t at, size_t end, const uint8_t*& weights,
                                    Totals (&totals)[kStrips][kRows]) {
    I sums[kStrips][kRows];
    QONNX_UNROLLED for (size_t i = 0; i < kStrips * kRows; ++i) {
      sums[i / kRows][i % kRows] = As<I>(Bytes{} + 128);
    }
    do {
      I places[kStrips];
      QONNX_UNROLLED for (size_t s = 0; s < kStrips; ++s) places[s] =
          Whole<I>(weights + s * kBytes);
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        const I table = On::LoadTable(tables + Whole<uint16_t>(rows[r] + at));
        QONNX_UNROLLED for (size_t s = 0; s < kStrips; ++s) {
          sums[s][r] = On::AddLookedUp(sums[s][r], table, places[s]);
        }
      }
      weights += kStrips * kBytes;
    } while ((at += sizeof(uint16_t)) != end);
    QONNX_UNROLLED for (size_t i = 0; i < kStrips * kRows; ++i) {
      const auto words = As<UnsignedShorts>(sums[i / kRows][i % kRows]);
      Totals& total = totals[i / kRows][i % kRows];
      total.words += words, total.upper += words >> 8;
    }
  }

  // Byte 4 * lane + v of a strip is channel v * kWidth + lane, so its four vectors come in order.
  static QONNX_INLINE void Store(const LookupBlock& block, const Totals (&totals)[kRows],
                                 size_t rounds, size_t first, size_t row) {
    constexpr size_t kVectors = On::kTileVectors;
    QONNX_UNROLLED for (size_t panel = 0; panel < 4; panel += kVectors) {
      const size_t channel = first + panel * kWidth;
      if (channel >= block.results.channels) return;
      I sums[kRows][kVectors];
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        const size_t c = channel + v * kWidth, byte = panel + v;
        const auto factor = Whole<Words>(block.factors + c);
        const Words start = Whole<Words>(block.results.bias + c) +
                            (Whole<Words>(block.offsets + c) - uint32_t(128 * rounds)) * factor;
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          const auto [words, upper] = totals[r];
          const auto pairs = As<Words>(byte % 2 ? upper : words - (upper << 8));
          sums[r][v] = As<I>(start + (byte < 2 ? pairs & 0xffff : pairs >> 16) * factor);
        }
      }
      StoreTile(sums, From(block.results, channel), row, Least(kRows, block.rows.count - row));
    }
  }

  static QONNX_INLINE Results From(Results results, size_t channel) {
    results.channels = Least(kPanel, results.channels - channel), results.scale += channel;
    if (results.factors) results.factors += channel, results.late_bias += channel;
    results.sums ? void(results.sums += channel) : void(results.codes += channel);
    return results;
  }
};

template <typename On>
void LookUp(const LookupBlock& block) {
  WithConstant<kLookupStrips>((block.results.channels + kBytes - 1) / kBytes,
                              [&](auto strips) { LookupMicrokernel<On, strips>::Run(block); });
}

// The compiler vectorizes it.
template <typename Step>
void ChooseTables(const uint8_t* __restrict x, size_t steps, uint16_t* __restrict places) {
  for (size_t i = 0; i < steps; ++i) {
    const uint32_t codes = Whole<Step>(x + i * sizeof(Step));
    const uint32_t pairs = codes | codes >> 6;
    places[i] = static_cast<uint16_t>((pairs & 15) << 4 | (pairs >> 8 & 0xf00));
  }
}

template <typename On>
void AddLookups(GemmConfig& config) {
  if constexpr (On::kTarget != Target::kPortable) {
    config.look_up = LookUp<On>;
    config.lookup_cost = On::kQuadsSaturate ? 1.4f : 2.4f;
    config.choose_tables[0] = ChooseTables<uint32_t>;
    config.choose_tables[1] = ChooseTables<uint16_t>;
  }
}

}  // namespace
}  // namespace qonnx::cpu
