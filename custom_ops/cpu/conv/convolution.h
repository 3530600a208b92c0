// A convolution whose weights are laid out for this CPU.
#pragma once

#include <memory>

#include "abi/context.h"

namespace qonnx::cpu {

// Along one axis.
struct Window {
  size_t kernel, stride, dilation, before, after;

  size_t Span() const { return (kernel - 1) * dilation + 1; }
  // How much of the padded input so many outputs read.
  size_t Reach(size_t outputs) const { return (outputs - 1) * stride + Span(); }
};

// Its arrays outlive the convolution.
struct Layer {
  size_t inputs, outputs;
  bool is_depthwise, channels_first;
  Window vertical, horizontal;
  const int8_t* weights;
  const float* scale;
  uint8_t x_zero;
  int w_zero;
  // For codes.
  const int32_t* bias;
  const uint8_t* table;
  int32_t y_zero;
  // For floats.
  const float* float_bias;

  size_t WeightsPerChannel() const {
    return (is_depthwise ? 1 : inputs) * vertical.kernel * horizontal.kernel;
  }
};

struct Extent {
  size_t input, before, output;
};

struct Images {
  const uint8_t* data;
  size_t count;
  Extent rows, columns;
};

class Convolution {
 public:
  virtual ~Convolution() = default;
  // `y` holds floats if the layer has a float bias, and otherwise codes.
  virtual void Run(const Context&, const Images&, void* y) const = 0;
};

std::unique_ptr<Convolution> MakeDense(const Layer&);
std::unique_ptr<Convolution> MakeDepthwise(const Layer&);

inline std::unique_ptr<Convolution> MakeConvolution(const Layer& layer) {
  return layer.is_depthwise ? MakeDepthwise(layer) : MakeDense(layer);
}

}  // namespace qonnx::cpu
