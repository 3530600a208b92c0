// Attention(q, k, v, [mask], [hidden], [gain]): softmax(scale * q k' + mask) v * gain, in float.
// Where `hidden` is not 0, the product counts as 0, even if it is NaN or infinite.
//
// Each tensor is [batch, heads, positions, depth] once its axes are taken in the order of its
// attribute `q_axes`, `k_axes`, `v_axes` or `y_axes`, which leaves the last one in place. Each head
// of k and v serves `repeats` neighbouring heads of q. Batches, heads and the masks broadcast.
//
// IntegerAttention takes q, k and v as uint8 codes, with the attributes `q_scale`, `q_zero` and so
// on.
#pragma once

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "ops/attention_views.h"

namespace qonnx {

template <typename T>
class Attention {
  static constexpr bool kTakesCodes = std::is_same_v<T, uint8_t>;
  static constexpr size_t kTaskQueries = 288, kLeastTask = 128 << 10;

 public:
  using Device = cpu::Device;

  explicit Attention(const Attributes& attributes)
      : q_axes_(Axes(attributes, "q_axes")),
        k_axes_(Axes(attributes, "k_axes")),
        v_axes_(Axes(attributes, "v_axes")),
        y_axes_(Axes(attributes, "y_axes")),
        repeats_(static_cast<size_t>(attributes.Int("repeats", 1, INT16_MAX))),
        scale_(attributes.Float("scale")),
        nan_to_zero_(attributes.Int("nan_to_zero", 0, 1) != 0) {
    if (!kTakesCodes) return;
    const auto zero = [&](const char* name) {
      return static_cast<int>(attributes.Int(name, 0, 255));
    };
    grids_ = {
        {}, {}, {}, zero("q_zero"), zero("k_zero"), zero("v_zero"), attributes.Float("v_scale")};
    scale_ *= attributes.Float("q_scale") * attributes.Float("k_scale");
  }

  void Compute(const Context& context) const {
    const auto q_in = context.Input<T>(0), k_in = context.Input<T>(1);
    const auto v_in = context.Input<T>(2);
    const HeadsView q(q_in.shape, q_axes_), k(k_in.shape, k_axes_), v(v_in.shape, v_axes_);
    OptionalRows mask(context, 3), hidden(context, 4), gain(context, 5);
    const auto with_masks = [&](size_t axis, size_t size) {
      return Broadcast({size, mask.size(axis), hidden.size(axis), gain.size(axis)});
    };
    const size_t batches = with_masks(0, Broadcast({q.sizes[0], k.sizes[0], v.sizes[0]}));
    const size_t heads =
        with_masks(1, Broadcast({q.sizes[1], k.sizes[1] * repeats_, v.sizes[1] * repeats_}));
    const size_t queries = with_masks(2, q.sizes[2]), keys = v.sizes[2];
    Require(q.sizes[3] == k.sizes[3] && q.sizes[3] > 0, "q and k must have one depth, above 0");
    Require(k.sizes[2] == keys || k.sizes[2] == 1, "k, v and the mask must have as many keys");
    mask.Widen(keys), hidden.Widen(keys), gain.Widen(1);
    Require(repeats_ == 1 || q.sizes[1] == k.sizes[1] * repeats_, "q has another count of heads");

    Shape shape(4);
    const size_t sizes[4] = {batches, heads, queries, v.sizes[3]};
    for (size_t i = 0; i < 4; ++i) shape[y_axes_[i]] = static_cast<int64_t>(sizes[i]);
    float* result = context.Output<float>(shape);
    const size_t size = batches * heads * queries * v.sizes[3];
    if (size == 0 || keys == 0) return void(std::fill_n(result, size, 0.0f));
    const HeadsView y(shape, y_axes_);

    const size_t parts = cpu::DivideUp(queries, kTaskQueries), part = cpu::DivideUp(queries, parts);
    const size_t run = cpu::DivideUp(kLeastTask, (part + 8) * keys * q.sizes[3]);
    context.ForBlocks(batches * heads * parts, run, [&](size_t begin, size_t end) {
      cpu::Buffer<float> scratch;
      for (size_t task = begin; task < end; ++task) {
        const size_t first = std::min(task % parts * part, queries);
        const size_t h = task / parts % heads, b = task / parts / heads;
        const cpu::Head head{{},
                             {},
                             {},
                             mask.Of(b, h, first),
                             hidden.Of(b, h, first),
                             gain.Of(b, h, first),
                             y.Of(result, b, h, first),
                             std::min(part, queries - first),
                             keys,
                             q.sizes[3],
                             v.sizes[3],
                             scale_,
                             nan_to_zero_};
        Attend(head, q.Of(q_in.data, b, h, first), k.Of(k_in.data, b, h / repeats_),
               v.Of(v_in.data, b, h / repeats_), scratch);
      }
    });
  }

 private:
  using Rows = cpu::Rows<const T>;

  void Attend(cpu::Head head, Rows q, Rows k, Rows v, cpu::Buffer<float>& scratch) const {
    const size_t needed =
        kTakesCodes ? config_.code_scratch_size(head) : config_.scratch_size(head, false);
    if (scratch.size() < needed) scratch = cpu::Buffer<float>({needed});
    if constexpr (kTakesCodes) {
      cpu::HeadCodes codes = grids_;
      codes.q = q, codes.k = k, codes.v = v;
      config_.attend_codes(head, codes, scratch.data());
    } else {
      head.q = q, head.k = k, head.v = v;
      config_.attend(head, scratch.data());
    }
  }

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
  cpu::HeadCodes grids_{};
};

}  // namespace qonnx
