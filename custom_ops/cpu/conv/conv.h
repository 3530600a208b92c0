// A convolution whose weights are packed for this CPU.
#pragma once

#include <memory>

#include "abi/context.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {

class Convolution {
 public:
  virtual ~Convolution() = default;
  // `y` holds codes if the layer has a table, and otherwise floats.
  virtual void Run(const Context&, const Images&, void* y) const = 0;
};

std::unique_ptr<Convolution> MakeDense(const ConvLayer&);
std::unique_ptr<Convolution> MakeDepthwise(const ConvLayer&);

}  // namespace qonnx::cpu
