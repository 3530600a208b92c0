// Primitives for vectors of bytes, in one form for every instruction set.
#pragma once

#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

constexpr size_t kBytes = sizeof(Bytes);

QONNX_INLINE Bytes Larger(Bytes a, Bytes b) { return a > b ? a : b; }

// Calls body(first, count) for vectors that cover `channels`. The last overlaps the one before,
// which is quicker than part of a vector.
template <typename Body>
QONNX_INLINE void ForChannelVectors(size_t channels, Body body) {
  if (channels < kBytes) return body(0, channels);
  for (size_t first = 0; first < channels; first += kBytes) {
    body(Least(first, channels - kBytes), kBytes);
  }
}

// Stores kCount quarters of a vector, from quarter `first` on, which must be known when compiling.
template <size_t kCount>
QONNX_INLINE void StoreQuarters(uint8_t* to, I vector, size_t first) {
  if constexpr (kCount == 3) {
    StoreQuarters<2>(to, vector, first);
    StoreQuarters<1>(to + 2 * kWidth, vector, first + 2);
  } else {
    std::memcpy(to, reinterpret_cast<const char*>(&vector) + first * kWidth, kCount * kWidth);
  }
}

// memcpy for at most twice kSize bytes, as two overlapping moves.
template <size_t kSize = kBytes / 2>
QONNX_INLINE void CopyShort(uint8_t* to, const uint8_t* from, size_t count) {
  if (count >= kSize) {
    std::memcpy(to, from, kSize);
    std::memcpy(to + count - kSize, from + count - kSize, kSize);
  } else if constexpr (kSize > 1) {
    CopyShort<kSize / 2>(to, from, count);
  }
}

}  // namespace
}  // namespace qonnx::cpu
