// What one thread does for each pointwise job, and the form that every kernel has.
#pragma once

#include "cuda/chunks.h"
#include "cuda/primitives.h"
#include "jobs/convolution.h"
#include "jobs/pointwise.h"

namespace qonnx::cuda {

// A block's copy of up to two tables, which its threads fill with one entry each.
struct Shared {
  uint8_t table[kBlockThreads], second_table[kBlockThreads];
};
static_assert(kBlockThreads == 256);

template <typename Job>
QONNX_INLINE void Share(const Job&, const Thread&, Shared&) {}

// A kernel has a block size, its shared memory, and a body. For most jobs the body is their
// overloads of Share and Work; one whose threads cooperate further specializes this.
template <typename Job>
struct KernelFor {
  static constexpr unsigned kThreads = kBlockThreads, kLeastResidentBlocks = 1;
  using Memory = Shared;

  static QONNX_INLINE void Run(const Job& job, const Thread& thread, Shared& shared) {
    Share(job, thread, shared);
    Barrier();
    Work(job, thread, shared);
  }
};

QONNX_INLINE void Share(const QuantizeJob& job, const Thread& thread, Shared& shared) {
  shared.table[thread.in_block] = job.table[thread.in_block];
}

QONNX_INLINE void Work(const QuantizeJob& job, const Thread& thread, const Shared& shared) {
  Map(thread, job.x, job.y, job.size,
      [&](float x) { return shared.table[RoundToCode(x / job.scale, job.zero)]; });
}

QONNX_INLINE void Share(const TableJob& job, const Thread& thread, Shared& shared) {
  shared.table[thread.in_block] = job.table[thread.in_block];
}

template <typename T, bool kIsSwish>
QONNX_INLINE void Work(const ActivationJob<T, kIsSwish>& job, const Thread& thread, const Shared&) {
  Map(thread, job.x, job.y, job.size,
      [](T x) { return FromFloat<T>(kIsSwish ? HardSwish(ToFloat(x)) : HardSigmoid(ToFloat(x))); });
}

QONNX_INLINE void Work(const TableJob& job, const Thread& thread, const Shared& shared) {
  Map(thread, job.x, job.y, job.size, [&](uint8_t code) { return shared.table[code]; });
}

QONNX_INLINE void Work(const CopyJob& job, const Thread& thread, const Shared&) {
  Map(thread, job.x, job.y, job.size, [](uint8_t byte) { return byte; });
}

QONNX_INLINE void Work(const FramesJob& job, const Thread& thread, const Shared&) {
  for (size_t i = thread.in_grid; i < job.size; i += thread.grid_size) {
    const size_t run = i / job.channels, pixel = run / job.window.kernel;
    const uint8_t* frame = job.Frame(pixel / job.pixels, run % job.window.kernel);
    job.y[i] = frame ? frame[pixel % job.pixels * job.channels + i % job.channels] : job.Padding();
  }
}

template <typename Input, typename Output>
struct PactChannel {
  float low, step, scale, offset, half, top, zero;

  QONNX_INLINE PactChannel(const PactParameters& p, size_t c)
      : low(p.low[c]),
        step(p.step[c]),
        scale(p.scale[c]),
        offset(p.offset[c]),
        half(p.half),
        top(p.top),
        zero(p.zero) {}

  QONNX_INLINE Output operator()(Input x) const {
    const float code = PactCode(ToFloat(x), low, step, half, top);
    return FromFloat<Output>(sizeof(Output) == 1 ? code : PactLevel(code, zero, scale, offset));
  }
};

template <typename Input, typename Output>
QONNX_INLINE void Work(const PactJob<Input, Output>& job, const Thread& thread, const Shared&) {
  using Channel = PactChannel<Input, Output>;
  if (job.channels == 1) return Map(thread, job.x, job.y, job.size, Channel(job.parameters, 0));
  constexpr size_t kCount = kChunkBytes / sizeof(Input);
  const auto whole = [&](size_t first) {
    const auto from = Chunk<Input, kCount>::Load(job.x + first);
    const size_t planes = first / job.plane;
    size_t c = planes % job.channels, left = (planes + 1) * job.plane - first;
    Channel channel(job.parameters, c);
    Chunk<Output, kCount> to;
    QONNX_UNROLLED for (size_t i = 0; i < kCount; ++i, --left) {
      if (left == 0) {
        left = job.plane, c = c + 1 == job.channels ? 0 : c + 1;
        channel = Channel(job.parameters, c);
      }
      to.values[i] = channel(from.values[i]);
    }
    to.Store(job.y + first);
  };
  ForChunks(thread, job.x, job.size, whole, [&](size_t i) {
    job.y[i] = Channel(job.parameters, i / job.plane % job.channels)(job.x[i]);
  });
}

}  // namespace qonnx::cuda
