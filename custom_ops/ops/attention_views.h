// The tensors of attention, each seen as [batch, heads, positions, depth].
#pragma once

#include <array>

#include "abi/context.h"
#include "cpu/attention/config.h"

namespace qonnx {

struct HeadsView {
  std::array<size_t, 4> sizes, strides;

  HeadsView(const Shape& shape, const Shape& axes) {
    Require(shape.size() == 4, "q, k and v must have 4 axes, and the mask no more");
    size_t own[4], stride = 1;
    for (size_t i = 4; i-- > 0; stride *= static_cast<size_t>(shape[i])) own[i] = stride;
    for (size_t i = 0; i < 4; ++i) {
      sizes[i] = static_cast<size_t>(shape[axes[i]]);
      strides[i] = sizes[i] == 1 ? 0 : own[axes[i]];
    }
  }

  template <typename T>
  cpu::Rows<T> Of(T* data, size_t batch, size_t head, size_t first = 0) const {
    if (data == nullptr) return {};
    return {data + batch * strides[0] + head * strides[1] + first * strides[2], strides[2],
            strides[1]};
  }
};

// An optional input that broadcasts, such as a mask.
class OptionalRows {
 public:
  OptionalRows(const Context& context, size_t place)
      : tensor_(context.OptionalInput<float>(place)), view_(FourAxes(), {0, 1, 2, 3}) {}

  size_t size(size_t axis) const { return view_.sizes[axis]; }

  // The microkernel reads `width` values of each row.
  void Widen(size_t width) {
    Require(size(3) == width || size(3) == 1, "k, v and the mask must have as many keys");
    if (!tensor_ || size(3) == width) return;
    for (size_t i = 0; i < tensor_->size; ++i) copy_.insert(copy_.end(), width, tensor_->data[i]);
    for (size_t& stride : view_.strides) stride *= width;
    tensor_->data = copy_.data();
  }

  cpu::Rows<const float> Of(size_t batch, size_t head, size_t first) const {
    return view_.Of(tensor_ ? tensor_->data : nullptr, batch, head, first);
  }

 private:
  Shape FourAxes() const {
    Shape shape = tensor_ ? tensor_->shape : Shape();
    while (shape.size() < 4) shape.insert(shape.begin(), 1);
    return shape;
  }

  std::optional<Tensor<float>> tensor_;
  HeadsView view_;
  std::vector<float> copy_;
};

}  // namespace qonnx
