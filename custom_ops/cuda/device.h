// Runs jobs on onnxruntime's CUDA stream. Their tensors are all on the GPU.
#pragma once

#include "abi/context.h"
#include "cuda/block_linear.h"
#include "cuda/code_arithmetic.h"
#include "cuda/dynamic_codes.h"
#include "cuda/layer.h"
#include "cuda/pooling.h"

namespace qonnx::cuda {

// `Grid::Launch(job, blocks, stream)` starts KernelFor<Job>, without waiting for it.
// `Grid::Time(job, blocks, stream)` waits for it, and gives its milliseconds if it can.
// `Grid::Upload(data, bytes, stream)` gives a copy on the GPU, which is whole when it returns.
template <typename Grid>
class Device {
 public:
  static constexpr const char* kProvider = "CUDAExecutionProvider";
  static constexpr bool kIsHost = false;

  using BlockLinear = cuda::BlockLinear<Device, Grid>;
  using Convolution = cuda::Convolution<Grid>;
  using DynamicConvolution = Convolution;
  static std::unique_ptr<Convolution> MakeConvolution(const ConvLayer& layer) {
    return std::make_unique<Convolution>(layer);
  }

  void Run(const Context& context, const WindowPoolJob& pool) const {
    const WindowJob job{pool, Geometry(pool.vertical, pool.horizontal, pool.images),
                        Divisor(DivideUp(pool.channels, kGroup))};
    const size_t threads = CheckedIndex(size_t{job.geometry.pixels} * job.groups.value());
    Grid::Launch(job, DivideUp(threads, kBlockThreads), context.Stream());
  }

  void Run(const Context& context, const ImagePoolJob<float>& job) const {
    const size_t threads = CheckedIndex(job.images * job.channels);
    Grid::Launch(job, DivideUp(threads, kBlockThreads), context.Stream());
  }

  void Run(const Context& context, const ImagePoolJob<uint8_t>& job) const {
    const size_t blocks = CheckedIndex(job.images * DivideUp(job.channels, kWarpLanes));
    Grid::Launch(job, blocks, context.Stream());
  }

  void Run(const Context& context, const DynamicCodesJob& job) const {
    ExtremesJob last{job.x, job.size, nullptr, job};
    if (const size_t blocks = std::min<size_t>(BlocksFor(job), 1024); blocks > 1) {
      // The codes are yet to be written, so their memory holds what the blocks find.
      const size_t to_boundary = (0 - reinterpret_cast<uintptr_t>(job.y)) % alignof(Extremes);
      auto* const of_blocks = reinterpret_cast<Extremes*>(job.y + to_boundary);
      Grid::Launch(ExtremesJob{job.x, job.size, of_blocks, job}, blocks, context.Stream());
      last.x = &of_blocks->least, last.size = 2 * blocks;
    }
    Grid::Launch(last, 1, context.Stream());
    if (job.size) Grid::Launch(job, BlocksFor(job), context.Stream());
  }

  // The pointwise jobs.
  template <typename Job>
  void Run(const Context& context, const Job& job) const {
    Grid::Launch(job, BlocksFor(job), context.Stream());
  }

  void Run(const Context& context, const ArithmeticJob& job) const {
    switch (job.form) {
      case Form::kMul:
        return Run(context, FormJob<Form::kMul>{job});
      case Form::kAdd:
        return Run(context, FormJob<Form::kAdd>{job});
      case Form::kMulAdd:
        return Run(context, FormJob<Form::kMulAdd>{job});
      case Form::kAddMul:
        return Run(context, FormJob<Form::kAddMul>{job});
    }
  }

 private:
  // A few chunks for each thread repay the block's copy of the tables.
  template <typename Job>
  static size_t BlocksFor(const Job& job) {
    constexpr size_t kBlockBytes = 4 * kChunkBytes * kBlockThreads, kMostBlocks = INT32_MAX;
    return std::min(DivideUp(job.size * ElementBytes(job), kBlockBytes), kMostBlocks);
  }

  template <typename Job>
  static size_t ElementBytes(const Job& job) {
    if constexpr (std::is_base_of_v<ArithmeticJob, Job>) {
      return 1;
    } else {
      return sizeof *job.x;
    }
  }
};

}  // namespace qonnx::cuda
