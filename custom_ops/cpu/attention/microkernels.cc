#include "cpu/attention/codes.h"

namespace qonnx::cpu {
namespace {

// Fewer queries do not repay packing.
constexpr size_t kFewQueries = 4;

size_t FloatChunkBytes(const Head& h) {
  return ChunkBytes(h.depth, h.value_depth, CacheType::kFloat32);
}

size_t ScratchSize(const Head& h, bool has_cache) {
  if (has_cache) return BlockScratch(h) + Padded(h.depth);
  if (h.queries < kFewQueries) return ScoreStride(h);
  return ChunkCount(h.keys) * FloatChunkBytes(h) / sizeof(float) + BlockScratch(h);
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
  const F factor(Softmax(h, query, 0, h.keys, scores));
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

// The last key fills its vector.
void Pack(const Head h, Chunks chunks) {
  constexpr size_t kStep = kWidth > 4 ? kWidth : 4;
  for (size_t key = 0; key < (h.keys + kStep - 1) / kStep * kStep; key += 4) {
    const float* rows[4];
    for (size_t j = 0; j < 4; ++j) rows[j] = h.k[Least(key + j, h.keys - 1)];
    float* to = Chunk<float>(h, chunks, key).KeyColumn(h, key);
    for (size_t d = 0; d < h.depth; d += 4) {
      TransposeFour(rows, d, Least(4, h.depth - d), to + d * kPanel, kPanel);
    }
  }
  for (size_t key = 0; key < h.keys; ++key) {
    float* to = Chunk<float>(h, chunks, key).ValueRow(h, key);
    ForVectors(h.value_depth, [&](size_t d, size_t count) QONNX_LAMBDA {
      StoreWhole(to + d, Isa::Load(h.v[key] + d, count));
    });
  }
}

void Attend(const Head& h, float* scratch) {
  if (h.queries < kFewQueries) {
    for (size_t query = 0; query < h.queries; ++query) AttendOne(h, query, scratch);
    return;
  }
  const Chunks chunks{reinterpret_cast<uint8_t*>(scratch), FloatChunkBytes(h)};
  Pack(h, chunks);
  AttendChunks<float, false>(h, chunks,
                             scratch + ChunkCount(h.keys) * chunks.stride / sizeof(float));
}

}  // namespace

template <>
AttentionConfig ConfigFor<AttentionConfig, kCompiledTarget>() {
  return {ScratchSize,
          Attend,
          [](const Head& h) { return CodeScratch(h).size; },
          AttendCodes,
          {Append<float>, Append<Half>, Append<uint8_t>},
          {AttendChunks<float, true>, AttendChunks<Half, true>, AttendChunks<uint8_t, true>}};
}

}  // namespace qonnx::cpu
