// Runs the pooling jobs on onnxruntime's thread pool.
#pragma once

#include "abi/context.h"
#include "cpu/pointwise/lookup.h"
#include "cpu/pooling/config.h"

namespace qonnx::cpu {

class Pooling {
 public:
  void Run(const Context&, const WindowPoolJob&) const;
  void Run(const Context&, const ImagePoolJob<uint8_t>&) const;
  void Run(const Context&, const ImagePoolJob<float>&) const;

 private:
  PoolingConfig windows_ = SelectConfig<PoolingConfig>();
  PointwiseKernels kernels_;
};

}  // namespace qonnx::cpu
