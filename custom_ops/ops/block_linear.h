// Floats [..., depth], rounded to int8 with a scale for each `block` values, times constant codes
// with a scale for the same blocks.
//
//   BlockLinear(x, codes, bias, factors, scale, zero, gated, [residual])
//       activation(sum(rounded(x) * ((codes - zero) * scale)) + bias) + residual
//
// `codes` are laid out as for GroupedLinear, with the depth padded to whole blocks. Without
// `has_zeros`, the zero point is the middle code, and `zero` has one unread row. With `is_gated`,
// silu(x) * gated takes the place of x.
#pragma once

#include "cpu/device.h"
#include "ops/linear_results.h"

namespace qonnx {

class BlockLinear {
  static constexpr size_t kGatedPlace = 6, kResidualPlace = 7, kTaskSize = 16 << 10;

 public:
  using Device = cpu::Device;

  explicit BlockLinear(const Attributes& attributes)
      : results_(attributes),
        depth_(static_cast<size_t>(attributes.Int("depth", 1, INT32_MAX))),
        block_(static_cast<size_t>(attributes.Int("block", 16, 256))),
        blocks_(cpu::DivideUp(depth_, block_)),
        bits_(static_cast<size_t>(attributes.Int("bits", 4, 8))),
        is_gated_(attributes.Flag("is_gated")),
        scale_(results_.PerChannel<float>(attributes, 4, blocks_)) {
    Require((block_ & (block_ - 1)) == 0 && bits_ % 4 == 0,
            "block must be a power of two, and bits 4 or 8");
    if (attributes.Flag("has_zeros")) zero_ = results_.PerChannel<uint8_t>(attributes, 5, blocks_);
    weights_.emplace(results_.PlainCodes(attributes, blocks_ * block_ * bits_ / 8));
  }

  void Compute(const Context& context) const {
    const LinearInputs<float> inputs(context, depth_, kResidualPlace, results_.channels());
    const LinearInputs<float> gated(context, depth_, kResidualPlace, results_.channels(),
                                    is_gated_ ? kGatedPlace : 0);
    Require(gated.x.shape == inputs.x.shape, "x and gated must have one shape");
    const cpu::LinearConfig& config = results_.config;
    const size_t padded = blocks_ * block_, row_runs = padded / std::min(block_, cpu::kLongestRun);
    const cpu::Buffer<int8_t> codes({inputs.rows, padded});
    const cpu::Buffer<cpu::Run> runs({inputs.rows, row_runs});
    const auto round = [&](size_t begin, size_t end) {
      std::vector<float> copy(is_gated_ || padded > depth_ ? padded : 0);
      for (size_t r = begin; r < end; ++r) {
        const float* x = inputs.x.data + r * depth_;
        if (is_gated_) {
          config.gate(x, gated.x.data + r * depth_, depth_, copy.data());
        } else if (!copy.empty()) {
          std::copy_n(x, depth_, copy.data());
        }
        config.round_in_blocks(copy.empty() ? x : copy.data(), padded, block_, &codes[r * padded],
                               &runs[r * row_runs]);
      }
    };
    if (inputs.rows > 0) context.ForBlocks(inputs.rows, kTaskSize / padded + 1, round);

    results_.Compute(
        context, inputs, padded,
        [&](size_t first, const cpu::Panel& panel, size_t at, const cpu::Epilogue& epilogue) {
          config.by_blocks[bits_ / 8](
              {&codes[first * padded], &runs[first * row_runs], padded,
               static_cast<size_t>(__builtin_ctzll(block_)),
               reinterpret_cast<const uint8_t*>(weights_->From(panel)), scale_.get() + at * blocks_,
               zero_ ? zero_.get() + at * blocks_ : nullptr},
              epilogue);
        });
  }

 private:
  LinearResults<float> results_;
  size_t depth_, block_, blocks_, bits_;
  bool is_gated_;
  std::shared_ptr<float[]> scale_;
  std::shared_ptr<uint8_t[]> zero_;
  std::optional<cpu::PackedWeights> weights_;
};

}  // namespace qonnx
