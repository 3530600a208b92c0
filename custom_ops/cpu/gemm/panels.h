// Cuts a layer's output channels into panels of a few vectors.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/gemm/config.h"
#include "jobs/matrix.h"

namespace qonnx::cpu {

struct Panel {
  size_t first_channel, channels, first_vector, vectors, first_input;
  // Of a node with several results: which it belongs to, and where it starts in that.
  size_t result = 0, place = 0;
};

class Panels {
 public:
  // Panels of the full width. Each result starts a new one.
  Panels(const std::vector<int64_t>& widths, const GemmConfig& config) {
    const size_t most = config.panel_vectors * config.lanes;
    for (size_t result = 0, first = 0; result < widths.size(); first += widths[result++]) {
      const auto width = static_cast<size_t>(widths[result]);
      for (size_t place = 0; place < width; place += most, vectors_ += config.panel_vectors) {
        panels_.push_back({first + place, std::min(most, width - place), vectors_,
                           config.panel_vectors, 0, result, place});
      }
    }
  }

  // A panel reads the inputs of its own group. Groups that are narrower than a vector are bundled,
  // with weights of 0 between them.
  Panels(const WeightMatrix& weights, size_t groups, const GemmConfig& config)
      : weights_(weights), group_outputs_(weights.outputs / groups) {
    const size_t bundled = std::clamp<size_t>(config.lanes / group_outputs_, 1, groups);
    inputs_ = bundled * weights.inputs;
    for (size_t group = 0; group < groups; group += bundled) {
      const size_t outputs = std::min(bundled, groups - group) * group_outputs_;
      const size_t vectors = DivideUp(outputs, config.lanes);
      const size_t count = DivideUp(vectors, config.panel_vectors);
      for (size_t i = 0; i < count; ++i) {
        const size_t first = i * vectors / count, end = (i + 1) * vectors / count;
        panels_.push_back({group * group_outputs_ + first * config.lanes,
                           std::min(end * config.lanes, outputs) - first * config.lanes,
                           vectors_ + first, end - first,
                           std::min(group, groups - bundled) * weights.inputs});
      }
      vectors_ += vectors;
    }
  }

  auto begin() const { return panels_.begin(); }
  auto end() const { return panels_.end(); }
  size_t size() const { return panels_.size(); }
  const Panel& operator[](size_t index) const { return panels_[index]; }
  // How many input channels each panel reads.
  size_t inputs() const { return inputs_; }
  size_t vectors() const { return vectors_; }

  // Writes one tap's weights of a channel, for the inputs that its panel reads.
  void ReadTap(const Panel& panel, size_t channel, size_t tap, int16_t* to) const {
    const WeightMatrix weights = weights_;  // A local copy cannot alias `to`.
    if (inputs_ > weights.inputs) std::fill_n(to, inputs_, 0);
    to += channel / group_outputs_ * weights.inputs - panel.first_input;
    for (size_t c = 0; c < weights.inputs; ++c) to[c] = weights.At(channel, c * weights.taps + tap);
  }

 private:
  WeightMatrix weights_{};
  size_t group_outputs_ = 0, inputs_ = 0, vectors_ = 0;
  std::vector<Panel> panels_;
};

}  // namespace qonnx::cpu
