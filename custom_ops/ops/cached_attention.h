// CachedAttention(q, k, v, cache, past, [mask], [hidden], [gain], [cos], [sin]): as Attention, on
// the `past` tokens in the cache and the new ones. It writes those into its input `cache`.
//
// q, k, v and the result are [batch, positions, heads * depth], with the last axis split or not.
// `cache` is [batch, slots, chunks, bytes], and the heads of k and v have the slots from `slot` on.
// With `cos` and `sin`, q and k are first turned as by Rotary.
#pragma once

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "ops/attention_views.h"

namespace qonnx {

class CachedAttention {
  static constexpr size_t kTaskQueries = 64;

 public:
  using Device = cpu::Device;

  explicit CachedAttention(const Attributes& attributes)
      : heads_(attributes.Int("heads", 1, INT16_MAX)),
        repeats_(attributes.Int("repeats", 1, INT16_MAX)),
        depth_(attributes.Int("depth", 1, INT16_MAX)),
        value_depth_(attributes.Int("value_depth", 1, INT16_MAX)),
        slot_(attributes.Int("slot", 0, INT32_MAX)),
        type_(static_cast<size_t>(attributes.Int("cache_type", 0, 2))),
        scale_(attributes.Float("scale")),
        nan_to_zero_(attributes.Flag("nan_to_zero")) {}

  void Compute(const Context& context) const {
    const auto q_in = context.Input<float>(0), k_in = context.Input<float>(1);
    const auto v_in = context.Input<float>(2);
    const auto cache = context.Input<uint8_t>(3);
    const auto past = context.Input<int64_t>(4);
    Require(q_in.shape.size() > 2 && past.size == 1, "q needs 3 axes or more, and past one number");
    Require(reinterpret_cast<uintptr_t>(cache.data) % alignof(float) == 0,
            "the cache must start at a multiple of 4 bytes");
    const int64_t batches = q_in.shape[0], positions = q_in.shape[1];
    const auto view = [&](const Shape& shape, size_t size, int64_t heads, int64_t depth) {
      const bool fits = shape.size() > 2 && shape[0] == batches && shape[1] == positions;
      Require(fits && size == static_cast<size_t>(batches * positions * heads * depth),
              "q, k and v must have one batch and length, and the sizes of the attributes");
      return HeadsView({batches, positions, heads, depth}, {0, 2, 1, 3});
    };
    const HeadsView q = view(q_in.shape, q_in.size, heads_ * repeats_, depth_);
    const HeadsView k = view(k_in.shape, k_in.size, heads_, depth_);
    const HeadsView v = view(v_in.shape, v_in.size, heads_, value_depth_);
    const HeadsView y({batches, positions, heads_ * repeats_, value_depth_}, {0, 2, 1, 3});
    const size_t keys = CheckedKeys(cache.shape, batches, past.data[0], positions);

    OptionalRows mask(context, 5), hidden(context, 6), gain(context, 7);
    OptionalRows cos(context, 8), sin(context, 9);
    for (const OptionalRows* rows : {&mask, &hidden, &gain, &cos, &sin}) {
      for (size_t axis = 0; axis < 3; ++axis) {
        Require(rows->size(axis) == 1 || rows->size(axis) == q.sizes[axis],
                "the inputs do not broadcast");
      }
    }
    mask.Widen(keys), hidden.Widen(keys), gain.Widen(1);
    const bool turns = cos.Of(0, 0, 0).data != nullptr;
    const auto suits = [&](const OptionalRows& x) {
      return x.size(1) == 1 && x.size(3) == q.sizes[3];
    };
    Require(!turns || (depth_ % 2 == 0 && suits(cos) && suits(sin)),
            "cos and sin must have one head, and the even depth of q");

    float* result = context.Output<float>({batches, positions, heads_ * repeats_ * value_depth_});
    if (q_in.size == 0) return;
    const size_t queries = q.sizes[2], heads = k.sizes[1], repeats = q.sizes[1] / heads;
    const auto chunk_bytes = static_cast<size_t>(cache.shape[3]);
    const auto run = [&](size_t index, size_t first, size_t count, bool appends, bool attends) {
      const size_t b = index / heads, own = index % heads, h = own * repeats;
      const cpu::Head head{q.Of(q_in.data, b, h, first),
                           k.Of(k_in.data, b, own),
                           v.Of(v_in.data, b, own),
                           mask.Of(b, h, first),
                           hidden.Of(b, h, first),
                           gain.Of(b, h, first),
                           y.Of(result, b, h, first),
                           count,
                           keys,
                           q.sizes[3],
                           v.sizes[3],
                           scale_,
                           nan_to_zero_,
                           repeats,
                           cos.Of(b, 0, first),
                           sin.Of(b, 0, first)};
      const size_t slot = b * cache.shape[1] + slot_ + own;
      const cpu::Chunks chunks{
          const_cast<uint8_t*>(cache.data) + slot * cache.shape[2] * chunk_bytes, chunk_bytes};
      const cpu::Buffer<float> scratch({config_.scratch_size(head, true)});
      Require(!appends || config_.append[type_](head, chunks, scratch.data()),
              "a key or a value is too large for float16");
      if (attends) config_.attend_cached[type_](head, chunks, scratch.data());
    };
    const size_t parts = cpu::DivideUp(queries, kTaskQueries), count = q.sizes[0] * heads;
    context.ForEach(count, [&](size_t index) { run(index, 0, queries, true, parts == 1); });
    if (parts == 1) return;
    context.ForEach(count * parts, [&](size_t task) {
      const size_t first = task % parts * kTaskQueries;
      run(task / parts, first, std::min(kTaskQueries, queries - first), false, true);
    });
  }

 private:
  size_t CheckedKeys(const Shape& cache, int64_t batches, int64_t past, int64_t positions) const {
    const size_t bytes = cpu::ChunkBytes(depth_, value_depth_, static_cast<cpu::CacheType>(type_));
    Require(cache.size() == 4 && cache[0] == batches && cache[1] >= slot_ + heads_ &&
                static_cast<size_t>(cache[3]) >= bytes && cache[3] % 64 == 0,
            "the cache must have the batch of q, and a slot of whole chunks for each head");
    const int64_t room = cache[2] * static_cast<int64_t>(cpu::kChunkTokens);
    Require(past >= 0 && past <= room - positions, "the cache has no room for these tokens");
    return static_cast<size_t>(past + positions);
  }

  cpu::AttentionConfig config_ = cpu::SelectConfig<cpu::AttentionConfig>();
  int64_t heads_, repeats_, depth_, value_depth_, slot_;
  size_t type_;
  float scale_;
  bool nan_to_zero_;
};

}  // namespace qonnx
