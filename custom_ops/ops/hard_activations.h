// HardSigmoid and HardSwish on floats. On 8-bit codes both are a Table.
#pragma once

#include "abi/context.h"
#include "jobs/pointwise.h"

namespace qonnx {

template <typename OnDevice, typename T, bool kIsSwish>
class HardActivation {
 public:
  using Device = OnDevice;

  explicit HardActivation(const Attributes&) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<T>(0);
    T* y = context.Output<T>(x.shape);
    if (x.size) device_.Run(context, ActivationJob<T, kIsSwish>{x.data, y, x.size});
  }

 private:
  Device device_;
};

}  // namespace qonnx
