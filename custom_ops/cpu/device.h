// Everything that an op can ask of the CPU.
#pragma once

#include "cpu/conv/conv.h"
#include "cpu/pointwise/pointwise.h"
#include "jobs/pooling.h"

namespace qonnx::cpu {

class Device : public Pointwise {
 public:
  static constexpr const char* kProvider = "CPUExecutionProvider";
  static constexpr bool kIsHost = true;

  using Convolution = cpu::Convolution;
  static std::unique_ptr<Convolution> MakeConvolution(const ConvLayer& layer) {
    return layer.is_depthwise ? MakeDepthwise(layer) : MakeDense(layer);
  }

  using Pointwise::Run;
  // Session leaves these to onnxruntime on the CPU. They are plain loops in reference.cc, which a
  // CUDA session checks its own kernels against.
  void Run(const Context&, const QuantizeJob&) const;
  void Run(const Context&, const WindowPoolJob&) const;
  void Run(const Context&, const ImagePoolJob<uint8_t>&) const;
};

}  // namespace qonnx::cpu
