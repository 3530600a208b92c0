// How the threads of a grid share a tensor: in chunks of 16 bytes, and single elements at its ends.
// It compiles for the host too, where tests run the kernels on an emulated grid.
#pragma once

#include <cstring>

#include "half.h"

namespace qonnx::cuda {

inline constexpr unsigned kBlockThreads = 256;
inline constexpr size_t kChunkBytes = 16;

struct Thread {
  unsigned in_block, block;
  size_t in_grid, grid_size;
};

template <typename T, size_t kCount>
struct Chunk {
  static constexpr size_t kBytes = kCount * sizeof(T);
  // As words, or the compiler would move bytes one by one.
  struct __attribute__((aligned(kBytes), may_alias)) Words {
    uint32_t words[kBytes / 4];
  };

  T values[kCount];

  static QONNX_INLINE bool IsAligned(const T* at) {
    return reinterpret_cast<uintptr_t>(at) % kBytes == 0;
  }

  static QONNX_INLINE Chunk LoadAligned(const T* from) {
    return BitCast<Chunk>(*reinterpret_cast<const Words*>(from));
  }

  static QONNX_INLINE Chunk Load(const T* from) {
    if (IsAligned(from)) return LoadAligned(from);
    Chunk chunk;
    QONNX_UNROLLED for (size_t i = 0; i < kCount; ++i) chunk.values[i] = from[i];
    return chunk;
  }

  QONNX_INLINE void Store(T* to) const {
    if (IsAligned(to)) {
      const Words all = BitCast<Words>(*this);
#ifdef __CUDA_ARCH__
      // Left to itself, nvcc shares stores with the other branch, and splits this one.
      if constexpr (kBytes == sizeof(uint4))
        return __stwb(reinterpret_cast<uint4*>(to), BitCast<uint4>(all));
      if constexpr (kBytes == sizeof(uint2))
        return __stwb(reinterpret_cast<uint2*>(to), BitCast<uint2>(all));
#endif
      *reinterpret_cast<Words*>(to) = all;
    } else {
      QONNX_UNROLLED for (size_t i = 0; i < kCount; ++i) to[i] = values[i];
    }
  }
};

// Calls whole(i) for this thread's chunks, which are aligned in `x`, and single(i) for its share of
// the elements before and after them.
template <typename T, typename Whole, typename Single>
QONNX_INLINE void ForChunks(const Thread& thread, const T* x, size_t size, Whole whole,
                            Single single) {
  constexpr size_t kCount = kChunkBytes / sizeof(T);
  const size_t to_boundary = (0 - reinterpret_cast<uintptr_t>(x)) % kChunkBytes / sizeof(T);
  const size_t head = to_boundary < size ? to_boundary : size, chunks = (size - head) / kCount;
  for (size_t i = thread.in_grid; i < chunks; i += thread.grid_size) whole(head + i * kCount);
  if (thread.in_grid < size - chunks * kCount) {
    single(thread.in_grid < head ? thread.in_grid : thread.in_grid + chunks * kCount);
  }
}

// y[i] = function(x[i])
template <typename Input, typename Output, typename Function>
QONNX_INLINE void Map(const Thread& thread, const Input* x, Output* y, size_t size,
                      Function function) {
  constexpr size_t kCount = kChunkBytes / sizeof(Input);
  const auto whole = [&](size_t first) {
    const auto from = Chunk<Input, kCount>::Load(x + first);
    Chunk<Output, kCount> to;
    QONNX_UNROLLED for (size_t i = 0; i < kCount; ++i) to.values[i] = function(from.values[i]);
    to.Store(y + first);
  };
  ForChunks(thread, x, size, whole, [&](size_t i) { y[i] = function(x[i]); });
}

}  // namespace qonnx::cuda
