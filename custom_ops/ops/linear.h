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
    const int32_t* zeros = attributes.Constant<int32_t>(5).data;
    has_zero_points_ = std::any_of(zeros, zeros + channels, [](int32_t z) { return z != 0; });
    radius_ = results_.gemm.multiply_narrow ? std::max<int32_t>(-least, most) : 0;
    w_sums_ = results_.Padded(reinterpret_cast<const int32_t*>(sums.data()));
    weights_.emplace(results_.gemm, results_.panels(),
                     reinterpret_cast<const uint8_t*>(weights.data), depth_, channels, radius_);
  }

  void Compute(const Context& context) const {
    const LinearInputs<uint8_t> inputs(context, depth_, 9, results_.channels());
    const auto x_zero = context.Input<uint8_t>(7);
    const auto x_scale = context.Input<float>(8);
    Require(x_zero.size == 1 && x_scale.size == 1, "x_zero and x_scale must be single values");
    cpu::Buffer<uint8_t> copy;
    cpu::IntegerBlock common = Rows(context, inputs, *x_zero.data, copy);
    common.x_scale = *x_scale.data;
    std::vector<uint32_t> x_sums(has_zero_points_ ? inputs.rows : 0);
    for (size_t row = 0; row < x_sums.size(); ++row) {
      const uint8_t* x = inputs.x.data + row * depth_;
      x_sums[row] =
          std::accumulate(x, x + depth_, static_cast<uint32_t>(0 - depth_ * *x_zero.data));
    }
    results_.Compute(
        context, inputs, weights_->run_bytes(),
        [&](size_t first, const cpu::Panel& panel, size_t at, const cpu::Epilogue& epilogue) {
          cpu::IntegerBlock block = common;
          block.gemm.rows.first += first * block.batch_step / cpu::kBatchRows;
          block.gemm.weights = weights_->From(panel);
          block.x_sums = has_zero_points_ ? &x_sums[first] : nullptr;
          block.w_zero = &w_zero_[at], block.w_sums = &w_sums_[at];
          block.offset = &offset_[at], block.scale = &scale_[at];
          results_.config.integers(block, epilogue);
        });
  }

 private:
  // The rows as this CPU's tile reads them: in place, or else from `copy`.
  cpu::IntegerBlock Rows(const Context& context, const LinearInputs<uint8_t>& inputs, uint8_t zero,
                         cpu::Buffer<uint8_t>& copy) const {
    const cpu::GemmConfig& gemm = results_.gemm;
    const size_t rows = inputs.rows, run = weights_->run_bytes();
    const uint8_t* const x = inputs.x.data;
    cpu::IntegerBlock block{};
    block.gemm.rows = {x, 0, depth_, 0, 0, 1, 0, 1, 0, run};
    if (!gemm.multiply_narrow) {
      block.multiply = gemm.multiply[cpu::kQuads], block.x_zero = zero;
      block.batch_step = cpu::kBatchRows * depth_;
      if (run == depth_ || rows == 0) return block;
      // A run that is rounded up reads a little too far, with weights of 0.
      copy = cpu::Buffer<uint8_t>({rows, depth_}, run - depth_);
      std::fill_n(std::copy_n(x, rows * depth_, copy.data()), run - depth_, 0);
    } else {
      constexpr size_t kTile = cpu::kNarrowRows, kTaskBytes = 4096;
      const size_t tiles = cpu::DivideUp(rows, kTile), bytes = gemm.narrow_bytes(run / 4);
      copy = cpu::Buffer<uint8_t>({tiles, bytes});
      context.ForBlocks(tiles, kTaskBytes / run + 1, [&](size_t begin, size_t end) {
        for (size_t tile = begin, first = begin * kTile; tile < end; ++tile, first += kTile) {
          const size_t count = std::min(kTile, rows - first);
          gemm.pack_narrow({x + first * depth_, count, depth_, run / 4, zero, radius_},
                           &copy[tile * bytes]);
        }
      });
      block.multiply = gemm.multiply_narrow, block.gemm.rows.step = bytes;
      block.batch_step = cpu::kBatchRows / kTile * bytes;
    }
    block.gemm.rows.first = copy.data();
    return block;
  }

  LinearResults<Output> results_;
  std::shared_ptr<float[]> scale_;
  std::shared_ptr<int32_t[]> w_zero_, offset_, w_sums_;
  bool has_zero_points_;
  size_t depth_;
  int32_t radius_;
  std::optional<cpu::PackedWeights> weights_;
};

}  // namespace qonnx
