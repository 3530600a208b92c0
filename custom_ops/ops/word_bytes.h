// WordBytes(x): uint16 codes [..., channels] as the bytes [..., 2 * channels] that layers take.
#pragma once

#include <cstring>

#include "cpu/device.h"

namespace qonnx {

class WordBytes {
 public:
  using Device = cpu::Device;

  explicit WordBytes(const Attributes&) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint16_t>(0);
    Shape shape = x.shape;
    Require(!shape.empty(), "the input must have an axis of channels");
    shape.back() *= 2;
    uint8_t* y = context.Output<uint8_t>(shape);
    if (x.size) std::memcpy(y, x.data, 2 * x.size);
  }
};

}  // namespace qonnx
