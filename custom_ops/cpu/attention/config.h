// Attention, for one instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qonnx::cpu {

template <typename T>
struct Rows {
  T* data;
  size_t stride;
  // To the same row of the next head.
  size_t head_stride = 0;

  T* operator[](size_t row) const { return data + row * stride; }
  T* At(size_t row, size_t head) const { return (*this)[row] + head * head_stride; }
};

// softmax(scale * q k' + mask) v * gain, for some queries of the heads that share k and v. No size
// is 0.
struct Head {
  Rows<const float> q, k, v;
  // Their data may be null. Where `hidden` is not 0, the score is the mask alone. `gain` has one
  // number for each query.
  Rows<const float> mask, hidden, gain;
  Rows<float> y;
  size_t queries, keys, depth, value_depth;
  float scale;
  // Whether a query whose softmax is NaN, as when all keys are masked by -inf, gives zeros.
  bool nan_to_zero;
  // Only with a cache: more than one head, and rotary positions for q and k unless `cos` is null.
  size_t heads = 1;
  Rows<const float> cos{}, sin{};
};

// They take the place of a Head's q, k and v. Its scale includes those of q and k.
struct HeadCodes {
  Rows<const uint8_t> q, k, v;
  int q_zero, k_zero, v_zero;
  float v_scale;
};

// One head's keys and values lie in chunks of this many tokens, each laid out for the products.
inline constexpr size_t kChunkTokens = 64;

enum class CacheType { kFloat32, kFloat16, kInt8 };

// The keys, the values with their depth filled up to 16, and a scale for each of either.
constexpr size_t ChunkBytes(size_t depth, size_t value_depth, CacheType type) {
  const size_t element = size_t{4} >> static_cast<size_t>(type);
  return kChunkTokens * ((depth + (value_depth + 15) / 16 * 16) * element + 2 * sizeof(float));
}

struct Chunks {
  uint8_t* data;
  size_t stride;
};

struct AttentionConfig {
  // In floats.
  size_t (*scratch_size)(const Head&, bool has_cache);
  void (*attend)(const Head&, float* scratch);
  size_t (*code_scratch_size)(const Head&);
  void (*attend_codes)(const Head&, const HeadCodes&, float* scratch);
  // By CacheType. The first writes the head's k and v, which have a row for each query, as the last
  // of its keys. It returns false if one is too large for the type.
  bool (*append[3])(const Head&, Chunks, float* scratch);
  void (*attend_cached[3])(const Head&, Chunks, float* scratch);
};

}  // namespace qonnx::cpu
