// Rounds floats to the grid that spans them. That grid never leaves the GPU.
#pragma once

#include "cuda/kernels.h"

namespace qonnx::cuda {

// Each block finds the extremes of its share of `x`.
struct ExtremesJob {
  const float* x;
  size_t size;
  // They go here. If it is null, there is one block, and it writes the grid of `codes`.
  Extremes* of_blocks;
  DynamicCodesJob codes;
};

template <>
struct KernelFor<ExtremesJob> {
  static constexpr unsigned kThreads = kBlockThreads, kLeastResidentBlocks = 1;

  struct Memory {
    Extremes of_threads[kThreads];
  };

  static QONNX_INLINE void Run(const ExtremesJob& job, const Thread& thread, Memory& memory) {
    Extremes own{};
    const auto whole = [&](size_t first) {
      const auto chunk = Chunk<float, kChunkBytes / sizeof(float)>::LoadAligned(job.x + first);
      QONNX_UNROLLED for (const float x : chunk.values) own.Include({x, x});
    };
    ForChunks(thread, job.x, job.size, whole, [&](size_t i) { own.Include({job.x[i], job.x[i]}); });
    for (unsigned half = kThreads / 2; half > 0; half /= 2) {
      if (half <= thread.in_block && thread.in_block < 2 * half)
        memory.of_threads[thread.in_block] = own;
      Barrier();
      if (thread.in_block < half) own.Include(memory.of_threads[thread.in_block + half]);
    }
    if (thread.in_block > 0) return;
    if (job.of_blocks) {
      job.of_blocks[thread.block] = own;
    } else {
      job.codes.WriteGrid(own);
    }
  }
};

// Once the grid is written.
QONNX_INLINE void Work(const DynamicCodesJob& job, const Thread& thread, const Shared&) {
  const float scale = *job.scale;
  const int32_t zero = *job.zero;
  Map(thread, job.x, job.y, job.size, [&](float x) { return RoundToCode(x / scale, zero); });
}

}  // namespace qonnx::cuda
