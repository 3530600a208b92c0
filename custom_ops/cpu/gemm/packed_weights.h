// A GEMM's weights, in the order in which its microkernel reads them.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/gemm/config.h"
#include "jobs/matrix.h"

namespace qonnx::cpu {

// A row of the input is read as runs of bytes, each padded to a multiple of 4. Output channels are
// cut into panels of a few vectors, as evenly as possible.
struct GemmLayout {
  size_t taps_per_run, runs, run_bytes, outputs, lanes, vectors, panels, most_panel_channels;

  GemmLayout(const WeightMatrix& weights, size_t run_taps, const GemmConfig& config)
      : taps_per_run(run_taps),
        runs(weights.taps / taps_per_run),
        run_bytes(DivideUp(taps_per_run * weights.inputs, 4) * 4),
        outputs(weights.outputs),
        lanes(config.lanes),
        vectors(DivideUp(outputs, lanes)),
        panels(DivideUp(vectors, config.panel_vectors)),
        most_panel_channels(config.panel_vectors * lanes) {}

  size_t Quads() const { return runs * run_bytes / 4; }
  size_t FirstVector(size_t panel) const { return panel * vectors / panels; }
  size_t FirstChannel(size_t panel) const { return FirstVector(panel) * lanes; }
  size_t Channels(size_t panel) const {
    return std::min(FirstChannel(panel + 1), outputs) - FirstChannel(panel);
  }
};

class PackedWeights {
 public:
  PackedWeights(const WeightMatrix& weights, const GemmLayout& layout, Packing packing)
      : parts_(packing == kPairs ? 2 : 1),
        vector_size_(layout.Quads() * parts_ * layout.lanes),
        data_({layout.vectors, vector_size_}) {
    std::fill_n(data_.data(), data_.size(), 0);
    std::vector<int16_t> column(4 * layout.Quads());
    const size_t lanes = layout.lanes;
    for (size_t panel = 0; panel < layout.panels; ++panel) {
      const size_t first = layout.FirstVector(panel), end = layout.FirstVector(panel + 1);
      for (size_t c = first * lanes; c < std::min(end * lanes, weights.outputs); ++c) {
        ReadChannel(weights, layout, c, column.data());
        int32_t* to =
            &data_[first * vector_size_ + (c / lanes - first) * parts_ * lanes + c % lanes];
        for (size_t quad = 0; quad < layout.Quads(); ++quad) {
          const int16_t* w = &column[4 * quad];
          int32_t* lane = to + quad * (end - first) * parts_ * lanes;
          if (packing == kPairs) {
            lane[0] = PackPair(w[0], w[2]), lane[lanes] = PackPair(w[1], w[3]);
          } else {
            lane[0] = PackQuad({w[0], w[1], w[2], w[3]});
            largest_pair_ = std::max({largest_pair_, std::abs(w[0] + w[1]), std::abs(w[2] + w[3])});
          }
        }
      }
    }
  }

  const int32_t* From(size_t vector) const { return &data_[vector * vector_size_]; }
  // Up to this code, two neighbouring products fit int16. Those of opposite signs always do.
  int LargestSafeCode() const { return INT16_MAX / largest_pair_; }

 private:
  // One output channel's weights, in the order of a row's bytes.
  static void ReadChannel(const WeightMatrix weights, const GemmLayout& layout, size_t channel,
                          int16_t* column) {
    for (size_t tap = 0; tap < weights.taps; ++tap) {
      int16_t* to = column + tap / layout.taps_per_run * layout.run_bytes +
                    tap % layout.taps_per_run * weights.inputs;
      for (size_t c = 0; c < weights.inputs; ++c)
        to[c] = weights.At(channel, c * weights.taps + tap);
    }
  }

  size_t parts_, vector_size_;
  Buffer<int32_t> data_;
  int largest_pair_ = 1;
};

}  // namespace qonnx::cpu
