// The rows that a product reads, and the residual that is added to its result.
#pragma once

#include "ops/broadcast.h"

namespace qonnx {

// The two broadcast over all axes but the last. That is rare, so it is done by copying.
template <typename T>
class LinearInputs {
 public:
  LinearInputs(const Context& context, size_t depth, size_t residual_place, size_t channels,
               size_t place = 0)
      : x(context.Input<T>(place)), residual(context.OptionalInput<float>(residual_place)) {
    Require(EndsIn(x.shape, depth), "the input's last axis does not match the weights");
    rows = x.size / depth;
    if (!residual) return;
    Require(EndsIn(residual->shape, channels), "the residual must have a value for each channel");
    const Shape leading = BroadcastShape(Leading(x.shape), Leading(residual->shape));
    rows = 1;
    for (const int64_t extent : leading) rows *= static_cast<size_t>(extent);
    Expand(x, leading, x_copy_);
    Expand(*residual, leading, residual_copy_);
  }

  Tensor<T> x;
  std::optional<Tensor<float>> residual;
  size_t rows;

 private:
  static bool EndsIn(const Shape& shape, size_t extent) {
    return !shape.empty() && static_cast<size_t>(shape.back()) == extent;
  }

  static Shape Leading(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

  template <typename Element>
  void Expand(Tensor<Element>& tensor, const Shape& leading, std::vector<Element>& copy) const {
    const Shape own = Leading(tensor.shape);
    if (own == leading) return;
    const auto width = static_cast<size_t>(tensor.shape.back());
    for (size_t row = 0; row < rows; ++row) {
      size_t at = 0;
      for (size_t axis = 0, rest = row, stride = width; axis < own.size(); ++axis) {
        const auto extent = static_cast<size_t>(ExtentOf(own, axis));
        at += rest % extent * stride;
        rest /= static_cast<size_t>(ExtentOf(leading, axis));
        stride *= extent;
      }
      copy.insert(copy.end(), tensor.data + at, tensor.data + at + width);
    }
    tensor.data = copy.data();
    tensor.size = copy.size();
    tensor.shape = leading;
    tensor.shape.push_back(static_cast<int64_t>(width));
  }

  std::vector<T> x_copy_;
  std::vector<float> residual_copy_;
};

}  // namespace qonnx
