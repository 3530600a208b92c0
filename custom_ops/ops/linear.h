// uint8 codes [..., depth] times constant int8 weights [depth, channels]. No sum saturates.
//
//   Linear(x, weights, bias, factors, scale, w_zero, offset, x_zero, x_scale, [residual])
//       sums = sum((x - x_zero) * (weights - w_zero)) + offset
//       activation(float(sums) * (scale * x_scale) + bias) + residual
//   LinearToCodes quantizes that, and LinearToSums gives `sums`.
//
// x_zero and x_scale are single values, which may change from run to run.
#pragma once

#include "cpu/device.h"
#include "ops/linear_results.h"

namespace qonnx {

template <typename Output>
class Linear {
 public:
  using Device = cpu::Device;

  explicit Linear(const Attributes& attributes)
      : results_(attributes),
        scale_(results_.template PerChannel<float>(attributes, 4)),
        w_zero_(results_.template PerChannel<int32_t>(attributes, 5)),
        offset_(results_.template PerChannel<int32_t>(attributes, 6)) {
    const auto weights = attributes.Constant<int8_t>(1);
    const size_t channels = results_.channels();
    depth_ = weights.size / channels;
    quads_ = 2 * cpu::DivideUp(depth_, 8);

    // Unsigned, since the sums wrap round as onnxruntime's do.
    std::vector<uint32_t> sums(channels);
    int8_t least = -1, most = 1;
    for (const int8_t* row = weights.data; row < weights.data + weights.size; row += channels) {
      for (size_t c = 0; c < channels; ++c) sums[c] += static_cast<uint32_t>(row[c]);
      for (size_t c = 0; c < channels; ++c) {
        least = std::min(least, row[c]);
        most = std::max(most, row[c]);
      }
    }
    radius_ = std::max<int32_t>(-least, most);
    const cpu::ResultPanels& panels = results_.panels();
    w_sums_ = panels.Padded(reinterpret_cast<const int32_t*>(sums.data()));
    weights_ = panels.Packed(reinterpret_cast<const uint8_t*>(weights.data), depth_, quads_,
                             static_cast<uint8_t>(radius_));
    const int32_t* zeros = attributes.Constant<int32_t>(5).data;
    has_zero_points_ = std::any_of(zeros, zeros + channels, [](int32_t z) { return z != 0; });
  }

  void Compute(const Context& context) const {
    const LinearInputs<uint8_t> inputs(context, depth_, 9, results_.channels());
    const auto x_zero = context.Input<uint8_t>(7);
    const auto x_scale = context.Input<float>(8);
    Require(x_zero.size == 1 && x_scale.size == 1, "x_zero and x_scale must be single values");
    const cpu::LinearConfig& config = results_.panels().config;
    const size_t rows = inputs.rows, tile_rows = config.tile_rows;

    const size_t count = cpu::DivideUp(rows, tile_rows), tile_bytes = config.tile_bytes(quads_);
    const cpu::Buffer<uint8_t> tiles({count, tile_bytes});
    context.ForBlocks(count, kPackingTask / quads_ + 1, [&](size_t begin, size_t end) {
      for (size_t tile = begin, first = begin * tile_rows; tile < end; ++tile, first += tile_rows) {
        config.pack_tile({inputs.x.data + first * depth_, std::min(tile_rows, rows - first), depth_,
                          quads_, *x_zero.data, radius_},
                         &tiles[tile * tile_bytes]);
      }
    });
    results_.Compute(context, inputs, 4 * quads_,
                     [&](size_t first, size_t panel, const cpu::Epilogue& epilogue) {
                       const size_t at = panel * config.panel;
                       config.integers({&tiles[first / tile_rows * tile_bytes],
                                        depth_,
                                        *x_zero.data,
                                        *x_scale.data,
                                        {weights_.get() + at * 4 * quads_, quads_},
                                        radius_,
                                        has_zero_points_ ? w_zero_.get() + at : nullptr,
                                        w_sums_.get() + at,
                                        offset_.get() + at,
                                        scale_.get() + at},
                                       epilogue);
                     });
  }

 private:
  // In quads of a tile.
  static constexpr size_t kPackingTask = 1024;

  LinearResults<Output> results_;
  std::shared_ptr<const float> scale_;
  std::shared_ptr<const int32_t> w_zero_, offset_, w_sums_;
  std::shared_ptr<const uint8_t> weights_;
  size_t depth_, quads_;
  int32_t radius_;
  bool has_zero_points_;
};

}  // namespace qonnx
