// Everything that an op can ask of the CPU.
#pragma once

#include "cpu/conv/chain.h"
#include "cpu/pointwise/pointwise.h"
#include "cpu/pooling/pooling.h"

namespace qonnx::cpu {

class Device : public Pointwise, public Pooling {
 public:
  static constexpr const char* kProvider = "CPUExecutionProvider";
  static constexpr bool kIsHost = true;

  using Convolution = cpu::Convolution;
  static std::unique_ptr<Convolution> MakeConvolution(const ConvLayer& layer) {
    return std::make_unique<Convolution>(layer);
  }

  using Pointwise::Run;
  using Pooling::Run;
};

}  // namespace qonnx::cpu
