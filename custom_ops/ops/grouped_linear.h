// Floats [..., depth] times constant uint8 codes, with a scale and a zero point for each `group`
// rows of each channel.
//
//   GroupedLinear(x, codes, bias, factors, scale, zero, start, [residual])
//       activation(start + sum(x * ((codes - zero) * scale)) + bias) + residual
//
// With 8 `bits`, `codes` is [depth, channels]. With 4, the depth is padded to a multiple of 8, and
// each 8 rows make 4: the first four are their lower nibbles. With `in_order`, the sums are those
// of onnxruntime's float GEMM on x86 with FMA: 1 for weights as they are here, and 2 for weights
// that it is given transposed.
#pragma once

#include "cpu/device.h"
#include "ops/linear_results.h"

namespace qonnx {

class GroupedLinear {
  // Beyond it, a sum of digits times codes could overflow.
  static constexpr int64_t kLargestGroup = 1 << 16;

 public:
  using Device = cpu::Device;

  explicit GroupedLinear(const Attributes& attributes)
      : results_(attributes),
        depth_(static_cast<size_t>(attributes.Int("depth", 1, INT32_MAX))),
        group_(static_cast<size_t>(attributes.Int("group", 8, kLargestGroup))),
        groups_(cpu::DivideUp(depth_, group_)),
        bits_(static_cast<size_t>(attributes.Int("bits", 4, 8))),
        in_order_(attributes.Int("in_order", 0, 2)),
        scale_(results_.PerChannel<float>(attributes, 4, groups_)),
        zero_(results_.PerChannel<uint8_t>(attributes, 5, groups_)),
        start_(results_.PerChannel<float>(attributes, 6)) {
    Require(group_ % 8 == 0 && bits_ % 4 == 0, "group must be a multiple of 8, and bits 4 or 8");
    Require(in_order_ != 1 || depth_ % 4 == 0, "in_order 1 needs a depth that is a multiple of 4");
    const size_t rows = bits_ == 4 ? cpu::DivideUp(depth_, 8) * 4 : depth_;
    weights_.emplace(results_.PlainCodes(attributes, rows));
  }

  void Compute(const Context& context) const {
    const LinearInputs<float> inputs(context, depth_, 7, results_.channels());
    const Tensor<float>& x = inputs.x;
    const size_t rows = inputs.rows;
    const cpu::LinearConfig& config = results_.config;
    const bool by_digits = !in_order_ && rows <= config.most_digit_rows;
    const bool by_floats = !by_digits && rows > 1;
    const auto multiply = (by_digits        ? config.by_digits
                           : by_floats      ? config.by_floats
                           : in_order_ == 2 ? config.one_row_in_lanes
                                            : config.one_row_in_order)[bits_ / 8];

    std::vector<cpu::FixedPointRow> fixed(by_digits ? rows : 0);
    const size_t row_digits = 3 * 8 * cpu::DivideUp(depth_, 8);
    const cpu::Buffer<int8_t> digits({fixed.size(), row_digits});
    const cpu::Buffer<float> groups({fixed.size(), groups_, 2});
    for (size_t r = 0; r < fixed.size(); ++r) {
      fixed[r] = {&digits[r * row_digits], &groups[r * groups_ * 2]};
      config.to_fixed_point(x.data + r * depth_, depth_, group_, fixed[r]);
    }

    results_.Compute(
        context, inputs, depth_ * (by_floats ? sizeof(float) : 1),
        [&](size_t first, const cpu::Panel& panel, size_t at, const cpu::Epilogue& epilogue) {
          const auto scratch =
              by_floats
                  ? cpu::Buffer<float>({cpu::kFloatDepth + epilogue.rows, results_.panel_width})
                  : cpu::Buffer<float>();
          multiply(
              {x.data + first * depth_, depth_, group_,
               reinterpret_cast<const uint8_t*>(weights_->From(panel)), scale_.get() + at * groups_,
               zero_.get() + at * groups_, start_.get() + at, fixed.data(), scratch.data()},
              epilogue);
        });
  }

 private:
  LinearResults<float> results_;
  size_t depth_, group_, groups_, bits_;
  int64_t in_order_;
  std::shared_ptr<float[]> scale_;
  std::shared_ptr<uint8_t[]> zero_;
  std::shared_ptr<float[]> start_;
  std::optional<cpu::PackedWeights> weights_;
};

}  // namespace qonnx
