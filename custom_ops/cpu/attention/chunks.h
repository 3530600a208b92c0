// Attention on keys and values that lie in chunks, as float, Half, or bytes with a scale each.
#pragma once

#include "cpu/attention/softmax.h"
#include "cpu/linear/float_microkernel.h"

namespace qonnx::cpu {
namespace {

// So many queries share the scratch for scores.
constexpr size_t kBlock = 24;

inline size_t Padded(size_t depth) { return (depth + 15) / 16 * 16; }
inline size_t ChunkCount(size_t keys) { return (keys + kChunkTokens - 1) / kChunkTokens; }
// An odd number of cache lines spreads a tile's rows over the cache.
inline size_t ScoreStride(const Head& h) { return ChunkCount(h.keys) * kChunkTokens + 16; }
inline size_t BlockScratch(const Head& h) {
  return Least(kBlock, h.queries * h.heads) * (ScoreStride(h) + Padded(h.depth) + kPanel) +
         Padded(h.value_depth);
}

template <typename T>
struct Chunk {
  // Keys are [panels, depth, kPanel], and values [tokens, padded depth].
  T *keys, *values;
  float *key_scales, *value_scales;

  Chunk(const Head& h, Chunks chunks, size_t token)
      : keys(reinterpret_cast<T*>(chunks.data + token / kChunkTokens * chunks.stride)),
        values(keys + kChunkTokens * h.depth),
        key_scales(reinterpret_cast<float*>(values + kChunkTokens * Padded(h.value_depth))),
        value_scales(key_scales + kChunkTokens) {}

  T* KeyColumn(const Head& h, size_t token) const {
    return keys + token % kChunkTokens / kPanel * kPanel * h.depth + token % kPanel;
  }
  T* ValueRow(const Head& h, size_t token) const {
    return values + token % kChunkTokens * Padded(h.value_depth);
  }
};

inline void CopyTurned(const Head& h, const float* x, size_t position, float* y) {
  if (!h.cos.data) return void(std::memcpy(y, x, h.depth * sizeof(float)));
  const float *cos = h.cos[position], *sin = h.sin[position];
  const size_t half = h.depth / 2;
  ForVectors(half, [&](size_t i, size_t count) QONNX_LAMBDA {
    const auto at = [&](const float* row, size_t shift) {
      return Isa::Load(row + i + shift, count);
    };
    const F first = at(x, 0), second = at(x, half);
    Isa::Store(y + i, first * at(cos, 0) - second * at(sin, 0), count);
    Isa::Store(y + i + half, second * at(cos, half) + first * at(sin, half), count);
  });
}

// Writes whole vectors. It returns the scale, which is infinite if a number does not fit.
template <typename T>
float Narrow(const float* x, size_t size, T* y) {
  F largest(1e-30f), poison(0.0f);
  ForVectors(size, [&](size_t i, size_t count) QONNX_LAMBDA {
    const F value = Isa::Load(x + i, count);
    largest = Max(Abs(value), largest), poison = poison + (value - value);
  });
  const float peak = LargestLane(largest), scale = sizeof(T) == 1 ? peak / 127 : 1;
  ForVectors(size, [&](size_t i, size_t count) QONNX_LAMBDA {
    const F value = Isa::Load(x + i, count);
    StoreFloats(y + i, sizeof(T) == 1 ? Max(value / F(scale), F(-127.0f)) : value);
  });
  // A byte cannot be NaN, but its scale can.
  return sizeof(T) == 2 && peak > 65504 ? INFINITY : scale + SumOfLanes(poison);
}

template <typename T>
bool Append(const Head& h, Chunks chunks, float* scratch) {
  bool fits = true;
  T* const narrow = reinterpret_cast<T*>(scratch + Padded(h.depth));
  for (size_t row = 0, token = h.keys - h.queries; row < h.queries; ++row, ++token) {
    const Chunk<T> chunk(h, chunks, token);
    CopyTurned(h, h.k[row], row, scratch);
    const float key_scale = Narrow(scratch, h.depth, narrow);
    T* const column = chunk.KeyColumn(h, token);
    for (size_t d = 0; d < h.depth; ++d) std::memcpy(column + d * kPanel, narrow + d, sizeof(T));
    const float value_scale = Narrow(h.v[row], h.value_depth, chunk.ValueRow(h, token));
    chunk.key_scales[token % kChunkTokens] = key_scale;
    chunk.value_scales[token % kChunkTokens] = value_scale;
    fits &= key_scale != INFINITY && value_scale != INFINITY;
  }
  return fits;
}

// Of a causal mask, each query sees only the first keys.
inline size_t KeysInSight(const Head& h, size_t query, size_t head, size_t least) {
  size_t keys = h.keys;
  while (h.mask.data && keys > least && h.mask.At(query, head)[keys - 1] == -INFINITY) --keys;
  return keys;
}

// Rows count through the heads first, and then through the queries.
template <typename T, bool kIsCache>
void AttendChunks(const Head& h, Chunks chunks, float* scratch) {
  const size_t stride = ScoreStride(h), most = Least(kBlock, h.queries * h.heads);
  float *scores = scratch, *sums = scores + most * stride, *q = sums + most * kPanel;
  for (size_t first = 0; first < h.queries * h.heads; first += kBlock) {
    const size_t rows = Least(kBlock, h.queries * h.heads - first);
    const auto each_row = [&](auto body) QONNX_LAMBDA {
      for (size_t r = rows; r-- > 0;) body(r, (first + r) / h.heads, (first + r) % h.heads);
    };
    size_t keys = kIsCache ? 1 : h.keys;
    const auto rescale = [&](float* Chunk<T>::* scales) QONNX_LAMBDA {
      for (size_t key = 0; sizeof(T) == 1 && key < keys; key += kWidth) {
        const float* own = Chunk<T>(h, chunks, key).*scales + key % kChunkTokens;
        for (float* x = scores + key; x < scores + rows * stride; x += stride) {
          StoreWhole(x, Whole<F>(x) * Whole<F>(own));
        }
      }
    };
    each_row([&](size_t r, size_t query, size_t head) {
      CopyTurned(h, h.q.At(query, head), query, q + r * h.depth);
      keys = KeysInSight(h, query, head, keys);
    });
    for (size_t key = 0; key < keys; key += kPanel) {
      MultiplyFloats<T>({q, h.depth, rows, h.depth, Chunk<T>(h, chunks, key).KeyColumn(h, key),
                         Least(kPanel, keys - key), scores + key, stride, false, kPanel,
                         kIsCache ? chunks.stride : 0});
    }
    rescale(&Chunk<T>::key_scales);
    float factors[kBlock];
    each_row([&](size_t r, size_t query, size_t head) {
      factors[r] = Softmax(h, query, head, keys, scores + r * stride);
    });
    rescale(&Chunk<T>::value_scales);
    for (size_t d = 0; d < h.value_depth; d += kPanel) {
      const size_t width = Least(kPanel, h.value_depth - d);
      for (size_t key = 0; key < keys; key += kChunkTokens) {
        MultiplyFloats<T>({scores + key, stride, rows, Least(kChunkTokens, keys - key),
                           Chunk<T>(h, chunks, key).values + d, width, sums, kPanel, key > 0,
                           Padded(h.value_depth), kIsCache ? chunks.stride : 0});
      }
      each_row([&](size_t r, size_t query, size_t head) {
        ForVectors(width, [&](size_t i, size_t count) QONNX_LAMBDA {
          const F sum = Whole<F>(sums + r * kPanel + i);
          Isa::Store(h.y.At(query, head) + d + i, sum * F(factors[r]), count);
        });
      });
    }
  }
}

}  // namespace
}  // namespace qonnx::cpu
