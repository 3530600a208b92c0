// LayerNorm over the last axis, or RMSNorm unless `centred`.
//
//   Normalize(x, gain, bias, factors) gives floats, and may give their codes as a second output.
//   NormalizeToCodes gives the codes alone.
#pragma once

#include "cpu/device.h"
#include "cpu/norm/config.h"
#include "ops/row_quantizer.h"

namespace qonnx {

template <bool kGivesFloats>
class Normalize {
 public:
  using Device = cpu::Device;

  explicit Normalize(const Attributes& attributes) {
    const auto gain = attributes.Constant<float>(1);
    Require(gain.size > 0, "the gain must not be empty");
    normalization_ = {gain.data,
                      ConstantOfSize<float>(attributes, 2, gain.size),
                      gain.size,
                      attributes.Float("epsilon"),
                      attributes.Int("centred", 0, 1) != 0,
                      ReadQuantizer(attributes, ConstantOfSize<float>(attributes, 3, gain.size))};
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    const size_t width = normalization_.width;
    Require(!x.shape.empty() && static_cast<size_t>(x.shape.back()) == width,
            "there must be one gain for each place of the last axis");
    float* y = kGivesFloats ? context.Output<float>(x.shape) : nullptr;
    uint8_t* codes = context.Output<uint8_t>(x.shape, kGivesFloats);
    if (x.size == 0) return;
    constexpr size_t kTaskSize = 16 << 10;
    context.ForBlocks(x.size / width, kTaskSize / width + 1, [&](size_t begin, size_t end) {
      const size_t at = begin * width;
      config_.normalize(normalization_, x.data + at, end - begin, y ? y + at : nullptr,
                        codes ? codes + at : nullptr);
    });
  }

 private:
  cpu::NormConfig config_ = cpu::SelectConfig<cpu::NormConfig>();
  cpu::Normalization normalization_;
};

}  // namespace qonnx
