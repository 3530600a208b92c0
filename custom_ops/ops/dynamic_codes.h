// DynamicCodes(x): the codes, the scale and the zero point that ONNX's DynamicQuantizeLinear gives
// for x clipped to `low` and `high`, which have 0 between them. NaN does not count for the range.
#pragma once

#include <cmath>

#include "cpu/device.h"
#include "cpu/formula/config.h"

namespace qonnx {

class DynamicCodes {
 public:
  using Device = cpu::Device;

  explicit DynamicCodes(const Attributes& attributes)
      : low_(attributes.Float("low")), high_(attributes.Float("high")) {
    Require(low_ <= 0 && 0 <= high_, "0 must lie between low and high");
  }

  void Compute(const Context& context) const {
    constexpr size_t kBlock = 32 << 10;
    const auto x = context.Input<float>(0);
    uint8_t* const y = context.Output<uint8_t>(x.shape);
    std::vector<cpu::Extremes> parts(cpu::DivideUp(x.size, kBlock));
    context.ForBlocks(x.size, kBlock, [&](size_t begin, size_t end) {
      parts[begin / kBlock] = config_.extremes(x.data + begin, end - begin);
    });
    float least = 0, most = 0;
    for (const cpu::Extremes& part : parts) {
      least = std::max(low_, std::min(least, part.least));
      most = std::min(high_, std::max(most, part.most));
    }
    const float scale = least == most ? 1 : (most - least) / UINT8_MAX;
    const uint8_t zero = RoundToCode(-least / scale, 0);
    if (float* to = context.Output<float>({}, 1)) *to = scale;
    if (uint8_t* to = context.Output<uint8_t>({}, 2)) *to = zero;
    // The ends of the range are the first code and the last, so saturating does the clipping.
    context.ForBlocks(x.size, kBlock, [&](size_t begin, size_t end) {
      config_.quantize(x.data + begin, end - begin, scale, zero, y + begin);
    });
  }

 private:
  const cpu::FormulaConfig config_ = cpu::SelectConfig<cpu::FormulaConfig>();
  float low_, high_;
};

}  // namespace qonnx
