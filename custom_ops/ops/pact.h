// Pact(x, low, step, scale, offset) gives float levels; PactCodes(x, low, step) gives uint8 codes.
// The parameters hold one value each, or one for each channel along `axis`. The attribute `top` is
// the largest code, and `half` is 0.5 to round to nearest or 0 to round down.
#pragma once

#include <cmath>
#include <type_traits>

#include "abi/context.h"
#include "jobs/pointwise.h"

namespace qonnx {

template <typename OnDevice, typename Input, typename Output>
class Pact {
  static constexpr bool kGivesLevels = !std::is_same_v<Output, uint8_t>;

 public:
  using Device = OnDevice;

  explicit Pact(const Attributes& attributes)
      : axis_(attributes.Int("axis")),
        half_(attributes.Float("half")),
        top_(attributes.Float("top")),
        zero_(kGivesLevels ? attributes.Float("zero") : 0.0f) {
    Require(top_ >= 0 && top_ <= (kGivesLevels ? 65535 : 255) && top_ == std::floor(top_),
            "top must be a whole number from 0 to 65535, or to 255 for codes");
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<Input>(0);
    const auto low = context.Input<float>(1);
    const size_t channels = low.size;
    const auto parameter = [&](size_t index) {
      const auto tensor = context.Input<float>(index);
      Require(tensor.size == channels, "the parameters must all have the same size");
      return tensor.data;
    };
    const float* step = parameter(2);
    const float* scale = kGivesLevels ? parameter(3) : step;
    const float* offset = kGivesLevels ? parameter(4) : low.data;
    const size_t plane = channels == 1 ? x.size : PlaneSize(x.shape, channels);
    const PactParameters parameters{low.data, step, scale, offset, half_, top_, zero_};
    Output* y = context.Output<Output>(x.shape);
    if (x.size == 0) return;
    device_.Run(context, PactJob<Input, Output>{x.data, y, x.size, channels, plane, parameters});
  }

 private:
  size_t PlaneSize(const Shape& shape, size_t channels) const {
    const auto rank = static_cast<int64_t>(shape.size());
    Require(-rank <= axis_ && axis_ < rank, "axis is out of range for the input");
    const int64_t axis = axis_ < 0 ? axis_ + rank : axis_;
    Require(static_cast<size_t>(shape[axis]) == channels,
            "the parameters must hold one value, or one for each channel");
    size_t size = 1;
    for (int64_t i = axis + 1; i < rank; ++i) size *= static_cast<size_t>(shape[i]);
    return size;
  }

  Device device_;
  int64_t axis_;
  float half_, top_, zero_;
};

}  // namespace qonnx
