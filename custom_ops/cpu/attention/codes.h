// Attention on uint8 codes. Both products run on pairs of int16, which no CPU saturates on: the
// codes less their zero points, and the softmax's weights with 15 bits.
#pragma once

#include "cpu/attention/chunks.h"
#include "cpu/isa/transpose.h"

namespace qonnx::cpu {
namespace {

constexpr float kUnitWeight = INT16_MAX;
// The sum of so many pairs of products stays within int32.
constexpr size_t kPairsAtOnce = 128;

inline size_t Pairs(size_t count) { return (count + 1) / 2; }
inline size_t WholePanels(size_t count) { return (count + kPanel - 1) / kPanel * kPanel; }

// A pair has the size of a float, and is moved as one.
struct CodeScratch {
  // Keys are [panels, pairs of the depth, kPanel], and values [pairs of keys, depth in whole
  // panels].
  size_t keys = 0, values, rows, scores, sums, size;

  explicit CodeScratch(const Head& h)
      : values(WholePanels(h.keys) * Pairs(h.depth)),
        rows(values + Pairs(h.keys) * WholePanels(h.value_depth)),
        scores(rows + kBlock * Padded(Pairs(h.depth > h.keys ? h.depth : h.keys))),
        sums(scores + kBlock * ScoreStride(h)),
        size(sums + kBlock * kPanel) {}
};

template <size_t kRows, size_t kVectors>
__attribute__((noinline)) void PairTile(const FloatProduct<float>& product, size_t first) {
  const FloatProduct<float> p = product;
  I sums[kRows][kVectors];
  QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = Isa::Repeat(0);
  }
  const float *x = p.x + first * p.x_stride, *end = x + p.depth, *panel = p.panel;
  do {
    I w[kVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) w[v] = Whole<I>(panel + v * kWidth);
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const I pair = RepeatQuad(x + r * p.x_stride);
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        sums[r][v] = Isa::AddPairs(sums[r][v], pair, w[v]);
      }
    }
    panel += p.panel_stride;
  } while (++x != end);
  QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      float* y = p.y + (first + r) * p.y_stride + v * kWidth;
      const F sum = Isa::ToFloats(sums[r][v]);
      StoreWhole(y, p.adds ? sum + Whole<F>(y) : sum);
    }
  }
}

// As MultiplyFloats, for an `x` and a panel that hold pairs.
inline void MultiplyPairs(FloatProduct<float> product) {
  for (size_t left = product.depth; left > 0; left -= product.depth, product.adds = true) {
    product.depth = Least(left, kPairsAtOnce);
    WithConstant<kPanelVectors>((product.channels + kWidth - 1) / kWidth, [&](auto vectors) {
      constexpr size_t kMost = kWidth > 4 ? 6 : 4;
      for (size_t first = 0; first < product.rows; first += kMost) {
        WithConstant<kMost>(Least(kMost, product.rows - first), [&](auto rows) {
          PairTile<decltype(rows)::value, decltype(vectors)::value>(product, first);
        });
      }
    });
    product.x += product.depth, product.panel += product.depth * product.panel_stride;
  }
}

// An odd count gets a last 0.
template <typename Number>
QONNX_INLINE void ToPairs(size_t count, float* pairs, Number number) {
  typedef int16_t Short __attribute__((may_alias));
  Short* __restrict to = reinterpret_cast<Short*>(pairs);
  for (size_t i = 0; i < count; ++i) to[i] = static_cast<int16_t>(number(i));
  if (count % 2) to[count] = 0;
}

inline void PackCodes(const Head h, const HeadCodes codes, const CodeScratch& at, float* scratch) {
  const size_t pairs = Pairs(h.depth), width = WholePanels(h.value_depth);
  for (size_t key = 0; key < WholePanels(h.keys); key += 4) {
    const float* rows[4];
    for (size_t j = 0; j < 4; ++j) {
      const uint8_t* k = codes.k[Least(key + j, h.keys - 1)];
      float* row = scratch + at.rows + j * Padded(pairs);
      ToPairs(h.depth, row, [=](size_t i) { return k[i] - codes.k_zero; });
      rows[j] = row;
    }
    float* to = scratch + at.keys + key / kPanel * kPanel * pairs + key % kPanel;
    for (size_t d = 0; d < pairs; d += 4) {
      TransposeFour(rows, d, Least(4, pairs - d), to + d * kPanel, kPanel);
    }
  }
  for (size_t key = 0; key < h.keys; key += 2) {
    // An odd last key meets a weight of 0.
    const uint8_t *low = codes.v[key], *high = codes.v[Least(key + 1, h.keys - 1)];
    float* __restrict to = scratch + at.values + key / 2 * width;
    for (size_t d = 0; d < h.value_depth; ++d) {
      const uint32_t pair = uint16_t(low[d] - codes.v_zero) | uint32_t(high[d] - codes.v_zero)
                                                                  << 16;
      std::memcpy(to + d, &pair, sizeof pair);
    }
  }
}

inline void AttendCodes(const Head& h, const HeadCodes& codes, float* scratch) {
  const CodeScratch at(h);
  PackCodes(h, codes, at, scratch);
  const size_t stride = ScoreStride(h), pairs = Pairs(h.depth),
               row_stride = (at.scores - at.rows) / kBlock;
  float *const rows = scratch + at.rows, *const scores = scratch + at.scores,
               *const sums = scratch + at.sums;
  for (size_t first = 0; first < h.queries; first += kBlock) {
    const size_t count = Least(kBlock, h.queries - first);
    for (size_t r = 0; r < count; ++r) {
      ToPairs(h.depth, rows + r * row_stride,
              [q = codes.q[first + r], zero = codes.q_zero](size_t i) { return q[i] - zero; });
    }
    for (size_t key = 0; key < h.keys; key += kPanel) {
      MultiplyPairs({rows, row_stride, count, pairs, scratch + at.keys + key * pairs,
                     Least(kPanel, h.keys - key), scores + key, stride, false});
    }
    float factors[kBlock];
    for (size_t r = 0; r < count; ++r) {
      float* const weights = scores + r * stride;
      factors[r] = Softmax(h, first + r, 0, h.keys, weights) * codes.v_scale / kUnitWeight;
      // Beside 1.5 * 2^23, a float's last bits are a whole number.
      ToPairs(h.keys, rows + r * row_stride,
              [=](size_t i) { return BitCast<uint32_t>(weights[i] * kUnitWeight + 0x1.8p23f); });
    }
    for (size_t d = 0; d < h.value_depth; d += kPanel) {
      const size_t width = Least(kPanel, h.value_depth - d);
      MultiplyPairs({rows, row_stride, count, Pairs(h.keys), scratch + at.values + d, width, sums,
                     kPanel, false, WholePanels(h.value_depth)});
      for (size_t r = 0; r < count; ++r) {
        ForVectors(width, [&](size_t i, size_t lanes) QONNX_LAMBDA {
          Isa::Store(h.y[first + r] + d + i, Whole<F>(sums + r * kPanel + i) * F(factors[r]),
                     lanes);
        });
      }
    }
  }
}

}  // namespace
}  // namespace qonnx::cpu
