// The weights of a dense convolution, in the order in which its loop reads them.
#pragma once

#include "cpu/conv/channels.h"

namespace qonnx::cpu {

// A window is read as runs of bytes: a row of the kernel each, or a tap each if it is dilated.
// Output channels are cut into panels of a few vectors, as evenly as can be.
struct DenseLayout {
  size_t taps_per_run, runs, run_bytes, lanes, vectors, panels;

  DenseLayout(const Layer& layer, const Kernels& kernels)
      : taps_per_run(layer.horizontal.dilation == 1 ? layer.horizontal.kernel : 1),
        runs(layer.vertical.kernel * layer.horizontal.kernel / taps_per_run),
        run_bytes(DivideUp(taps_per_run * layer.inputs, 4) * 4),
        lanes(kernels.lanes),
        vectors(DivideUp(layer.outputs, lanes)),
        panels(DivideUp(vectors, kernels.dense_vectors)) {}

  size_t Quads() const { return runs * run_bytes / 4; }
  size_t FirstVector(size_t panel) const { return panel * vectors / panels; }
};

class DenseWeights {
 public:
  DenseWeights(const Layer& layer, const DenseLayout& layout, Packing packing)
      : parts_(packing == kPairs ? 2 : 1),
        vector_size_(layout.Quads() * parts_ * layout.lanes),
        data_({layout.vectors, vector_size_}) {
    std::fill_n(data_.data(), data_.size(), 0);
    std::vector<int16_t> window(4 * layout.Quads());
    const size_t lanes = layout.lanes;
    for (size_t panel = 0; panel < layout.panels; ++panel) {
      const size_t first = layout.FirstVector(panel), end = layout.FirstVector(panel + 1);
      for (size_t c = first * lanes; c < std::min(end * lanes, layer.outputs); ++c) {
        ReadWindow(layer, layout, c, window.data());
        int32_t* to =
            &data_[first * vector_size_ + (c / lanes - first) * parts_ * lanes + c % lanes];
        for (size_t quad = 0; quad < layout.Quads(); ++quad) {
          const int16_t* w = &window[4 * quad];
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
  static void ReadWindow(const Layer& layer, const DenseLayout& layout, size_t channel,
                         int16_t* window) {
    const size_t taps = layout.runs * layout.taps_per_run;
    const int8_t* from = layer.weights + channel * layer.WeightsPerChannel();
    for (size_t tap = 0; tap < taps; ++tap) {
      int16_t* to = window + tap / layout.taps_per_run * layout.run_bytes +
                    tap % layout.taps_per_run * layer.inputs;
      for (size_t c = 0; c < layer.inputs; ++c) to[c] = from[c * taps + tap] - layer.w_zero;
    }
  }

  size_t parts_, vector_size_;
  Buffer<int32_t> data_;
  int largest_pair_ = 1;
};

}  // namespace qonnx::cpu
