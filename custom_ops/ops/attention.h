// Attention(q, k, v, [mask], [hidden]): softmax(scale * q k' + mask) v, in float. Where `hidden` is
// not 0, the product counts as 0, even if it is NaN or infinite.
//
// Each tensor is [batch, heads, positions, depth] once its axes are taken in the order of its
// attribute `q_axes`, `k_axes`, `v_axes` or `y_axes`, which leaves the last one in place. Each head
// of k and v serves `repeats` neighbouring heads of q. Batches, heads and the masks broadcast.
#pragma once

#include <array>

#include "cpu/attention/config.h"
#include "cpu/buffer.h"
#include "cpu/device.h"

namespace qonnx {

class Attention {
  static constexpr size_t kTaskQueries = 288, kLeastTask = 128 << 10;

  struct View {
    std::array<size_t, 4> sizes, strides;

    View(const Shape& shape, const Shape& axes) {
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
      return {data + batch * strides[0] + head * strides[1] + first * strides[2], strides[2]};
    }
  };

  // An optional input, with a value for each query and key.
  class Mask {
   public:
    Mask(const Context& context, size_t place)
        : tensor_(context.OptionalInput<float>(place)), view_(FourAxes(), {0, 1, 2, 3}) {}

    size_t size(size_t axis) const { return view_.sizes[axis]; }

    // The microkernel reads a value for each key.
    void Widen(size_t keys) {
      Require(size(3) == keys || size(3) == 1, "k, v and the mask must have as many keys");
      if (!tensor_ || size(3) == keys) return;
      for (size_t i = 0; i < tensor_->size; ++i) copy_.insert(copy_.end(), keys, tensor_->data[i]);
      for (size_t& stride : view_.strides) stride *= keys;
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
    View view_;
    std::vector<float> copy_;
  };

 public:
  using Device = cpu::Device;

  explicit Attention(const Attributes& attributes)
      : q_axes_(Axes(attributes, "q_axes")),
        k_axes_(Axes(attributes, "k_axes")),
        v_axes_(Axes(attributes, "v_axes")),
        y_axes_(Axes(attributes, "y_axes")),
        repeats_(static_cast<size_t>(attributes.Int("repeats", 1, INT16_MAX))),
        scale_(attributes.Float("scale")),
        nan_to_zero_(attributes.Int("nan_to_zero", 0, 1) != 0) {}

  void Compute(const Context& context) const {
    const auto q_in = context.Input<float>(0), k_in = context.Input<float>(1);
    const auto v_in = context.Input<float>(2);
    const View q(q_in.shape, q_axes_), k(k_in.shape, k_axes_), v(v_in.shape, v_axes_);
    Mask mask(context, 3), hidden(context, 4);
    const auto with_masks = [&](size_t axis, size_t size) {
      return Broadcast({size, mask.size(axis), hidden.size(axis)});
    };
    const size_t batches = with_masks(0, Broadcast({q.sizes[0], k.sizes[0], v.sizes[0]}));
    const size_t heads =
        with_masks(1, Broadcast({q.sizes[1], k.sizes[1] * repeats_, v.sizes[1] * repeats_}));
    const size_t queries = with_masks(2, q.sizes[2]), keys = v.sizes[2];
    Require(q.sizes[3] == k.sizes[3] && q.sizes[3] > 0, "q and k must have one depth, above 0");
    Require(k.sizes[2] == keys || k.sizes[2] == 1, "k, v and the mask must have as many keys");
    mask.Widen(keys), hidden.Widen(keys);

    Shape shape(4);
    const size_t sizes[4] = {batches, heads, queries, v.sizes[3]};
    for (size_t i = 0; i < 4; ++i) shape[y_axes_[i]] = static_cast<int64_t>(sizes[i]);
    float* result = context.Output<float>(shape);
    const size_t size = batches * heads * queries * v.sizes[3];
    if (size == 0 || keys == 0) return void(std::fill_n(result, size, 0.0f));
    const View y(shape, y_axes_);

    const size_t parts = cpu::DivideUp(queries, kTaskQueries), part = cpu::DivideUp(queries, parts);
    const size_t run = cpu::DivideUp(kLeastTask, (part + 8) * keys * q.sizes[3]);
    context.ForBlocks(batches * heads * parts, run, [&](size_t begin, size_t end) {
      cpu::Buffer<float> scratch;
      for (size_t task = begin; task < end; ++task) {
        const size_t first = std::min(task % parts * part, queries);
        const size_t h = task / parts % heads, b = task / parts / heads;
        const cpu::Head head{q.Of(q_in.data, b, h, first),
                             k.Of(k_in.data, b, h / repeats_),
                             v.Of(v_in.data, b, h / repeats_),
                             mask.Of(b, h, first),
                             hidden.Of(b, h, first),
                             y.Of(result, b, h, first),
                             std::min(part, queries - first),
                             keys,
                             q.sizes[3],
                             v.sizes[3],
                             scale_,
                             nan_to_zero_};
        if (const size_t needed = config_.scratch_size(head); scratch.size() < needed) {
          scratch = cpu::Buffer<float>({needed});
        }
        config_.attend(head, scratch.data());
      }
    });
  }

 private:
  static Shape Axes(const Attributes& attributes, const char* name) {
    const Shape axes = attributes.Ints(name, 4, 0, 3), in_order{0, 1, 2, 3};
    Require(axes[3] == 3 && std::is_permutation(axes.begin(), axes.end(), in_order.begin()),
            "the axes must be an order of 0 to 2, and then 3");
    return axes;
  }

  static size_t Broadcast(std::initializer_list<size_t> sizes) {
    size_t common = 1;
    for (const size_t size : sizes) {
      Require(size == 1 || common == 1 || size == common, "the inputs do not broadcast");
      if (size != 1) common = size;
    }
    return common;
  }

  cpu::AttentionConfig config_ = cpu::SelectConfig<cpu::AttentionConfig>();
  Shape q_axes_, k_axes_, v_axes_, y_axes_;
  size_t repeats_;
  float scale_;
  bool nan_to_zero_;
};

}  // namespace qonnx
