// Floats [..., depth], rounded to int8 with a scale for each `block` values, times constant codes
// with a scale for the same blocks.
//
//   BlockLinear(x, codes, bias, factors, scale, zero, gated, [residual])
//       activation(sum(rounded(x) * ((codes - zero) * scale)) + bias) + residual
//
// `codes` are laid out as for GroupedLinear, with the depth padded to whole blocks. Without
// `has_zeros`, the zero point is the middle code, and `zero` has one unread row. With `is_gated`,
// silu(x) * gated takes the place of x. cuda/block_linear.h has the GPU's.
#pragma once

#include "cpu/device.h"
#include "ops/block_layer.h"
#include "ops/linear_results.h"

namespace qonnx {

class BlockLinear {
  static constexpr size_t kGatedPlace = 6, kResidualPlace = 7, kTaskSize = 16 << 10;

 public:
  using Device = cpu::Device;

  explicit BlockLinear(const Attributes& attributes)
      : results_(attributes), layer_(attributes), is_gated_(attributes.Flag("is_gated")) {
    Require(layer_.channels == results_.channels(), "the bias does not match the weights");
    scale_ = results_.Padded(layer_.scale, layer_.blocks);
    if (layer_.zero) zero_ = results_.Padded(layer_.zero, layer_.blocks);
    weights_.emplace(results_.PlainCodes(attributes, layer_.CodeRows()));
  }

  void Compute(const Context& context) const {
    const LinearInputs<float> inputs(context, layer_.depth, kResidualPlace, results_.channels());
    const LinearInputs<float> gated(context, layer_.depth, kResidualPlace, results_.channels(),
                                    is_gated_ ? kGatedPlace : 0);
    Require(gated.x.shape == inputs.x.shape, "x and gated must have one shape");
    const cpu::LinearConfig& config = results_.config;
    const size_t padded = layer_.blocks * layer_.block, row_runs = padded / layer_.Run();
    const cpu::Buffer<int8_t> codes({inputs.rows, padded});
    const cpu::Buffer<cpu::Run> runs({inputs.rows, row_runs});
    const auto round = [&](size_t begin, size_t end) {
      std::vector<float> copy(is_gated_ || padded > layer_.depth ? padded : 0);
      for (size_t r = begin; r < end; ++r) {
        const float* x = inputs.x.data + r * layer_.depth;
        if (is_gated_) {
          config.gate(x, gated.x.data + r * layer_.depth, layer_.depth, copy.data());
        } else if (!copy.empty()) {
          std::copy_n(x, layer_.depth, copy.data());
        }
        config.round_in_blocks(copy.empty() ? x : copy.data(), padded, layer_.block,
                               &codes[r * padded], &runs[r * row_runs]);
      }
    };
    if (inputs.rows > 0) context.ForBlocks(inputs.rows, kTaskSize / padded + 1, round);

    results_.Compute(
        context, inputs, padded,
        [&](size_t first, const cpu::Panel& panel, size_t at, const cpu::Epilogue& epilogue) {
          config.by_blocks[layer_.bits / 8](
              {&codes[first * padded], &runs[first * row_runs], padded,
               static_cast<size_t>(__builtin_ctzll(layer_.block)),
               reinterpret_cast<const uint8_t*>(weights_->From(panel)),
               scale_.get() + at * layer_.blocks,
               zero_ ? zero_.get() + at * layer_.blocks : nullptr},
              epilogue);
        });
  }

 private:
  LinearResults<float> results_;
  BlockLayer layer_;
  bool is_gated_;
  std::shared_ptr<float[]> scale_;
  std::shared_ptr<uint8_t[]> zero_;
  std::optional<cpu::PackedWeights> weights_;
};

}  // namespace qonnx
