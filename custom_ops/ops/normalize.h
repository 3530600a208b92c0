// LayerNorm over the last axis, or RMSNorm unless `centred`.
//
//   Normalize(x, gain, bias, factors) gives floats, and may give their codes as a second output.
//   NormalizeToCodes gives the codes alone.
//
// With `in_order`, a LayerNorm has the bits of onnxruntime's SkipLayerNormalization.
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
    const auto config = cpu::SelectConfig<cpu::NormConfig>();
    const bool in_order = attributes.Int("in_order", 0, normalization_.is_centred) != 0;
    loop_ = in_order ? config.in_order : config.normalize;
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
    // Whole vectors of rows.
    const size_t rows = (kTaskSize / width / 16 + 1) * 16;
    context.ForBlocks(x.size / width, rows, [&](size_t begin, size_t end) {
      const size_t at = begin * width;
      loop_(normalization_, x.data + at, end - begin, y ? y + at : nullptr,
            codes ? codes + at : nullptr);
    });
  }

 private:
  cpu::NormConfig::Loop* loop_;
  cpu::Normalization normalization_;
};

}  // namespace qonnx
