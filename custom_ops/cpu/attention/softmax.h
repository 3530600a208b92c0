// The softmax of one query's scores.
#pragma once

#include "cpu/attention/config.h"
#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

// Turns its products with the first `keys` into weights, in place, and returns their factor.
inline float Softmax(const Head& h, size_t query, size_t head, size_t keys, float* scores) {
  const float* mask = h.mask.data ? h.mask.At(query, head) : nullptr;
  const float* hidden = h.hidden.data ? h.hidden.At(query, head) : nullptr;
  const float gain = h.gain.data ? *h.gain.At(query, head) : 1;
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
  if (total == total || !h.nan_to_zero) return gain / total;
  std::memset(scores, 0, keys * sizeof(float));
  return gain;
}

}  // namespace
}  // namespace qonnx::cpu
