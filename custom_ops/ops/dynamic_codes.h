// DynamicCodes(x): the codes, the scale and the zero point that ONNX's DynamicQuantizeLinear gives
// for x clipped to `low` and `high`, which have 0 between them. NaN does not count for the range.
#pragma once

#include "abi/context.h"
#include "jobs/pointwise.h"

namespace qonnx {

template <typename OnDevice>
class DynamicCodes {
 public:
  using Device = OnDevice;

  explicit DynamicCodes(const Attributes& attributes)
      : limits_{attributes.Float("low"), attributes.Float("high")} {
    Require(limits_.least <= 0 && 0 <= limits_.most, "0 must lie between low and high");
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    uint8_t* const y = context.Output<uint8_t>(x.shape);
    float* const scale = context.Output<float>({}, 1);
    uint8_t* const zero = context.Output<uint8_t>({}, 2);
    Require(scale && zero, "there must be three results");
    device_.Run(context, DynamicCodesJob{x.data, y, x.size, limits_, scale, zero});
  }

 private:
  Device device_;
  Extremes limits_;
};

}  // namespace qonnx
