// Attention in float, for one instruction set.
#pragma once

#include <cstddef>

namespace qonnx::cpu {

template <typename T>
struct Rows {
  T* data;
  size_t stride;

  T* operator[](size_t row) const { return data + row * stride; }
};

// softmax(scale * q k' + mask) v, for some queries of one head. No size is 0.
struct Head {
  Rows<const float> q, k, v;
  // Their data may be null. Where `hidden` is not 0, the score is the mask alone.
  Rows<const float> mask, hidden;
  Rows<float> y;
  size_t queries, keys, depth, value_depth;
  float scale;
  // Whether a query whose softmax is NaN, as when all keys are masked by -inf, gives zeros.
  bool nan_to_zero;
};

struct AttentionConfig {
  // In floats.
  size_t (*scratch_size)(const Head&);
  void (*attend)(const Head&, float* scratch);
};

}  // namespace qonnx::cpu
