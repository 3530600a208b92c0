// The op of ops/block_linear.h, with one result and no step after the bias.
#pragma once

#include "cuda/block_product.h"
#include "cuda/constants.h"
#include "ops/block_layer.h"

namespace qonnx::cuda {

template <typename OnDevice, typename Grid>
class BlockLinear {
 public:
  using Device = OnDevice;

  explicit BlockLinear(const Attributes& attributes) : layer_(attributes) {
    Require(attributes.Int("results", 1, 8) == 1 && attributes.Int("activation", 0, 3) == 0 &&
                !attributes.Flag("is_gated"),
            "on a GPU there is one result, and no gate or activation");
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    Require(!x.shape.empty() && static_cast<size_t>(x.shape.back()) == layer_.depth,
            "the input's last axis does not match the weights");
    Require(!context.OptionalInput<float>(7), "on a GPU there is no residual");
    Shape shape = x.shape;
    shape.back() = static_cast<int64_t>(layer_.channels);
    BlockJob job{};
    job.x = x.data, job.y = context.Output<float>(shape);
    job.rows = CheckedIndex(x.size / layer_.depth);
    if (job.rows == 0) return;
    const Packed& packed = packed_.Get(layer_, context.Stream());
    job.depth = CheckedIndex(layer_.depth), job.channels = CheckedIndex(layer_.channels);
    job.block = CheckedIndex(layer_.block), job.run = CheckedIndex(layer_.Run());
    job.channel_tiles = Divisor(DivideUp(job.channels, BlockJob::kChannels));
    job.weights = packed.weights.get(), job.has_nibbles = layer_.bits == 4;
    job.scale = packed.scale.get(), job.zero = packed.zero.get(), job.bias = packed.bias.get();
    const size_t blocks = DivideUp(job.rows, BlockJob::kRows) * job.channel_tiles.value();
    Grid::Launch(job, CheckedIndex(blocks), context.Stream());
  }

 private:
  struct Packed {
    OnGpu<uint32_t> weights;
    OnGpu<float> scale, bias;
    OnGpu<uint8_t> zero;

    Packed(const BlockLayer& layer, void* stream) {
      const size_t channels = layer.channels, count = layer.blocks * channels;
      std::vector<uint32_t> words(layer.CodeRows() / 4 * channels);
      for (size_t row = 0; row < layer.CodeRows(); ++row) {
        for (size_t c = 0; c < channels; ++c) {
          words[row / 4 * channels + c] |= uint32_t{layer.codes[row * channels + c]} << row % 4 * 8;
        }
      }
      std::vector<uint8_t> zeros(count, static_cast<uint8_t>(1 << (layer.bits - 1)));
      if (layer.zero) zeros.assign(layer.zero, layer.zero + count);
      weights = Upload<Grid>(words, stream), zero = Upload<Grid>(zeros, stream);
      scale = Upload<Grid>(std::vector<float>(layer.scale, layer.scale + count), stream);
      bias = Upload<Grid>(std::vector<float>(layer.bias, layer.bias + channels), stream);
    }
  };

  const BlockLayer layer_;
  PackedOnce<Packed> packed_;
};

}  // namespace qonnx::cuda
