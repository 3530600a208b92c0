// WordBytes(x): uint16 codes [..., channels] as the bytes [..., 2 * channels] that layers take.
#pragma once

#include "abi/context.h"
#include "jobs/pointwise.h"

namespace qonnx {

template <typename OnDevice>
class WordBytes {
 public:
  using Device = OnDevice;

  explicit WordBytes(const Attributes&) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint16_t>(0);
    Shape shape = x.shape;
    Require(!shape.empty(), "the input must have an axis of channels");
    shape.back() *= 2;
    uint8_t* y = context.Output<uint8_t>(shape);
    const auto* bytes = reinterpret_cast<const uint8_t*>(x.data);
    if (x.size) device_.Run(context, CopyJob{bytes, y, 2 * x.size});
  }

 private:
  Device device_;
};

}  // namespace qonnx
