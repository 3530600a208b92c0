#include "cpu/attention/config.h"
#include "cpu/isa/transpose.h"
#include "cpu/linear/float_microkernel.h"

namespace qonnx::cpu {
namespace {

// So many queries share the scratch for scores. Fewer than kFewQueries do not repay packing.
constexpr size_t kBlock = 24, kFewQueries = 4;

size_t InPanels(size_t count) { return (count + kPanel - 1) / kPanel * kPanel; }
// An odd number of cache lines spreads a tile's rows over the cache.
size_t ScoreStride(const Head& h) { return InPanels(h.keys) + 16; }

size_t ScratchSize(const Head& h) {
  if (h.queries < kFewQueries) return ScoreStride(h);
  return InPanels(h.keys) * h.depth + InPanels(h.value_depth) * h.keys +
         kBlock * (ScoreStride(h) + kPanel);
}

// Turns a query's products into weights, in place, and returns what makes their sum 1.
float Softmax(const Head& h, size_t query, float* scores) {
  const float* mask = h.mask.data ? h.mask.data + query * h.mask.stride : nullptr;
  const float* hidden = h.hidden.data ? h.hidden.data + query * h.hidden.stride : nullptr;
  const size_t keys = h.keys;
  const F scale(h.scale);
  F largest(-INFINITY), sum(0.0f);
  ForVectors(keys, [&](size_t i, size_t count) QONNX_LAMBDA {
    F score = Isa::Load(scores + i, count) * scale;
    if (hidden) {
      const auto is_shown = As<Words>(Abs(Isa::Load(hidden + i, count))) == 0;
      score = As<F>(As<Words>(score) & As<Words>(is_shown));
    }
    if (mask) score = score + Isa::Load(mask + i, count);
    if (count < kWidth) {
      alignas(64) float limits[kWidth];
      for (size_t lane = 0; lane < kWidth; ++lane) limits[lane] = lane < count ? 0 : -INFINITY;
      score = score + Whole<F>(limits);
    }
    StoreWhole(scores + i, score);
    largest = Max(score, largest);
  });
  const F peak(LargestLane(largest));
  for (size_t i = 0; i < keys; i += kWidth) {
    const F weight = Exp2(Max(F(-127.0f), (Whole<F>(scores + i) - peak) * F(1.44269504f)));
    StoreWhole(scores + i, weight);
    sum = sum + weight;
  }
  const float total = SumOfLanes(sum);
  if (total == total || !h.nan_to_zero) return 1 / total;
  std::memset(scores, 0, keys * sizeof(float));
  return 1;
}

template <size_t kKeys>
QONNX_INLINE void DotProducts(const Head& h, const float* q, size_t first, float* scores) {
  F sums[kKeys];
  QONNX_UNROLLED for (size_t j = 0; j < kKeys; ++j) sums[j] = F(0.0f);
  ForVectors(h.depth, [&](size_t i, size_t count) QONNX_LAMBDA {
    const F part = Isa::Load(q + i, count);
    QONNX_UNROLLED for (size_t j = 0; j < kKeys; ++j) {
      sums[j] = Fma(part, Isa::Load(h.k[first + j] + i, count), sums[j]);
    }
  });
  QONNX_UNROLLED for (size_t j = 0; j < kKeys; ++j) scores[first + j] = SumOfLanes(sums[j]);
}

// A decoding step reads the cache once, where it lies.
void AttendOne(const Head h, size_t query, float* scores) {
  ForTiles<4>(h.keys, [&](size_t first, auto keys) QONNX_LAMBDA {
    DotProducts<decltype(keys)::value>(h, h.q[query], first, scores);
  });
  const F factor(Softmax(h, query, scores));
  for (size_t first = 0; first < h.value_depth; first += 4 * kWidth) {
    const size_t width = Least(4 * kWidth, h.value_depth - first);
    WithConstant<4>((width + kWidth - 1) / kWidth, [&](auto vectors) QONNX_LAMBDA {
      constexpr size_t kVectors = decltype(vectors)::value;
      const auto count = [&](size_t v) { return v + 1 < kVectors ? kWidth : width - v * kWidth; };
      F sums[kVectors];
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[v] = F(0.0f);
      for (size_t key = 0; key < h.keys; ++key) {
        QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
          sums[v] =
              Fma(F(scores[key]), Isa::Load(h.v[key] + first + v * kWidth, count(v)), sums[v]);
        }
      }
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        Isa::Store(h.y[query] + first + v * kWidth, sums[v] * factor, count(v));
      }
    });
  }
}

// To [panels, depth, kPanel]. The last key fills its vector.
void PackKeys(const Head h, float* packed) {
  constexpr size_t kStep = kWidth > 4 ? kWidth : 4;
  for (size_t key = 0; key < (h.keys + kStep - 1) / kStep * kStep; key += 4) {
    const float* rows[4];
    for (size_t j = 0; j < 4; ++j) rows[j] = h.k[Least(key + j, h.keys - 1)];
    float* to = packed + key / kPanel * kPanel * h.depth + key % kPanel;
    for (size_t d = 0; d < h.depth; d += 4) {
      TransposeFour(rows, d, Least(4, h.depth - d), to + d * kPanel, kPanel);
    }
  }
}

// To [panels, keys, kPanel].
void PackValues(const Head h, float* packed) {
  for (size_t key = 0; key < h.keys; ++key) {
    ForVectors(h.value_depth, [&](size_t d, size_t count) QONNX_LAMBDA {
      float* to = packed + (d / kPanel * h.keys + key) * kPanel + d % kPanel;
      StoreWhole(to, Isa::Load(h.v[key] + d, count));
    });
  }
}

void Attend(const Head& h, float* scratch) {
  if (h.queries < kFewQueries) {
    for (size_t query = 0; query < h.queries; ++query) AttendOne(h, query, scratch);
    return;
  }
  const size_t stride = ScoreStride(h);
  float *keys = scratch, *values = keys + InPanels(h.keys) * h.depth;
  float *scores = values + InPanels(h.value_depth) * h.keys, *sums = scores + kBlock * stride;
  PackKeys(h, keys);
  PackValues(h, values);
  for (size_t first = 0; first < h.queries; first += kBlock) {
    const size_t rows = Least(kBlock, h.queries - first);
    for (size_t key = 0; key < h.keys; key += kPanel) {
      MultiplyFloats({h.q[first], h.q.stride, rows, h.depth, keys + key * h.depth,
                      Least(kPanel, h.keys - key), scores + key, stride, false});
    }
    float factors[kBlock];
    for (size_t r = 0; r < rows; ++r) factors[r] = Softmax(h, first + r, scores + r * stride);
    for (size_t d = 0; d < h.value_depth; d += kPanel) {
      const size_t width = Least(kPanel, h.value_depth - d);
      MultiplyFloats(
          {scores, stride, rows, h.keys, values + d * h.keys, width, sums, kPanel, false});
      for (size_t r = 0; r < rows; ++r) {
        ForVectors(width, [&](size_t i, size_t count) QONNX_LAMBDA {
          Isa::Store(h.y[first + r] + d + i, Whole<F>(sums + r * kPanel + i) * F(factors[r]),
                     count);
        });
      }
    }
  }
}

}  // namespace

template <>
AttentionConfig ConfigFor<AttentionConfig, kCompiledTarget>() {
  return {ScratchSize, Attend};
}

}  // namespace qonnx::cpu
