// uint8 rows times constant int8 weights, requantized to codes or scaled to floats.
//
// It is an indirect GEMM: each row is given by a pointer, and may be scattered in runs. So a
// convolution reads its windows in place, and a plain matrix is the case of one run.
#pragma once

#include <mutex>
#include <optional>
#include <type_traits>

#include "cpu/gemm/channel_parameters.h"
#include "cpu/gemm/packed_weights.h"
#include "cpu/isa/instruction_set.h"

namespace qonnx::cpu {

struct GemmRows {
  const uint8_t* const* starts;
  size_t count;
  // Each run's offset from its row's start. A run is read up to a multiple of 4 bytes.
  const size_t* run_starts;
  // From Gemm::PackingFor.
  Packing packing;
};

// Many threads may use one at once. The caller cuts the work into tasks, by rows and by panels.
class Gemm {
 public:
  // In a row, the input channels of `taps_per_run` taps follow each other without a gap.
  Gemm(const WeightMatrix& weights, const OutputStage& stage, size_t taps_per_run = 1)
      : weights_(weights),
        layout_(weights, taps_per_run, config_),
        channels_(weights, stage, config_.lanes) {
    if (config_.to_codes[kQuads] && channels_.weights_fit_bytes()) {
      quads_.emplace(weights, layout_, kQuads);
    }
  }

  const GemmLayout& layout() const { return layout_; }

  // The faster packing, wherever it cannot saturate on these very codes.
  Packing PackingFor(const uint8_t* codes, size_t count) const {
    if (!quads_) return kPairs;
    const int safe = config_.quads_saturate ? quads_->LargestSafeCode() : 255;
    return safe >= 255 || config_.largest_code(codes, count) <= safe ? kQuads : kPairs;
  }

  // Writes one panel's channels of each row. `y` is the panel's first channel in the first row.
  template <typename Output>
  void Multiply(const GemmRows& rows, size_t panel, Output* y, size_t y_stride) const {
    const GemmBlock block{rows.starts,
                          rows.count,
                          rows.run_starts,
                          layout_.runs,
                          layout_.run_bytes,
                          Packed(rows.packing).From(layout_.FirstVector(panel)),
                          layout_.FirstChannel(panel),
                          layout_.Channels(panel),
                          channels_.requantization(),
                          y,
                          y_stride};
    (std::is_same_v<Output, float> ? config_.to_floats : config_.to_codes)[rows.packing](block);
  }

 private:
  // Most layers never need pairs, which take twice the memory.
  const PackedWeights& Packed(Packing packing) const {
    if (packing == kQuads) return *quads_;
    std::call_once(pairs_made_, [&] { pairs_.emplace(weights_, layout_, kPairs); });
    return *pairs_;
  }

  const GemmConfig config_ = SelectConfig<GemmConfig>();
  const WeightMatrix weights_;
  const GemmLayout layout_;
  const ChannelParameters channels_;
  std::optional<PackedWeights> quads_;
  mutable std::optional<PackedWeights> pairs_;
  mutable std::once_flag pairs_made_;
};

}  // namespace qonnx::cpu
