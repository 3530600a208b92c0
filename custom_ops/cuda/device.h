// Runs the pointwise jobs on onnxruntime's CUDA stream. Their tensors are all on the GPU.
#pragma once

#include "abi/context.h"
#include "cuda/code_arithmetic.h"

namespace qonnx::cuda {

// `Grid::Launch(job, blocks, stream)` starts Share and Work, without waiting for them.
template <typename Grid>
class Device {
 public:
  static constexpr const char* kProvider = "CUDAExecutionProvider";

  template <typename Job>
  void Run(const Context& context, const Job& job) const {
    // A few chunks for each thread repay the block's copy of the tables.
    constexpr size_t kBlockBytes = 4 * kChunkBytes * kBlockThreads, kMostBlocks = INT32_MAX;
    const size_t blocks = (job.size * ElementBytes(job) - 1) / kBlockBytes + 1;
    Grid::Launch(job, static_cast<unsigned>(std::min(blocks, kMostBlocks)), context.Stream());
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
