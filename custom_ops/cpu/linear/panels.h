// A matrix's channels, cut into panels. Each result of a node starts a new one.
#pragma once

#include <algorithm>
#include <vector>

#include "abi/context.h"
#include "cpu/buffer.h"
#include "cpu/isa/instruction_set.h"
#include "cpu/linear/config.h"
#include "cpu/linear/weight_memory.h"

namespace qonnx::cpu {

struct ResultPanel {
  size_t index;
  // Which result it belongs to, and where it starts in that and in the whole matrix.
  size_t result, place, first_channel;
  size_t channels;
};

class ResultPanels {
 public:
  explicit ResultPanels(const std::vector<int64_t>& widths) {
    for (size_t result = 0; result < widths.size(); ++result) {
      const auto width = static_cast<size_t>(widths[result]);
      for (size_t place = 0; place < width; place += config.panel) {
        const size_t channels = std::min(config.panel, width - place);
        panels_.push_back({panels_.size(), result, place, channels_ + place, channels});
      }
      channels_ += width;
    }
  }

  const LinearConfig config = SelectConfig<LinearConfig>();

  // From [rows, channels] to [panels, rows, a whole panel].
  template <typename T>
  std::shared_ptr<const T> Padded(const T* values, size_t rows = 1) const {
    const size_t size = panels_.size() * rows * config.panel;
    const auto memory = AllocateWeights(size * sizeof(T));
    T* const padded = reinterpret_cast<T*>(memory.get());
    std::fill_n(padded, size, T{});
    for (const ResultPanel& panel : panels_) {
      for (size_t row = 0; row < rows; ++row) {
        std::copy_n(values + row * channels_ + panel.first_channel, panel.channels,
                    padded + (panel.index * rows + row) * config.panel);
      }
    }
    return {memory, padded};
  }

  // From bytes [rows, channels], padded with zeros, to a WeightPanel for each panel.
  std::shared_ptr<const uint8_t> Packed(const uint8_t* bytes, size_t rows, size_t quads,
                                        uint8_t shift = 0) const {
    const size_t width = config.panel;
    const auto packed = AllocateWeights(panels_.size() * quads * 4 * width);
    std::vector<uint8_t> padded(4 * width);
    for (size_t quad = 0; quad < quads; ++quad) {
      for (const ResultPanel& panel : panels_) {
        const uint8_t* four[4];
        for (size_t i = 0, row = 4 * quad; i < 4; ++i, ++row) {
          const size_t count = row < rows ? panel.channels : 0;
          four[i] = count ? bytes + row * channels_ + panel.first_channel : bytes;
          if (count == width) continue;
          std::fill(std::copy_n(four[i], count, &padded[i * width]),
                    padded.data() + (i + 1) * width, 0);
          four[i] = &padded[i * width];
        }
        config.pack_weights(four, shift, packed.get() + (panel.index * quads + quad) * 4 * width);
      }
    }
    return packed;
  }

  // Calls body(first_row, rows, panel). Neighbouring tasks have the same rows, which stay in the
  // second cache while the weights pass by.
  template <typename Body>
  void ForEach(const Context& context, size_t rows, size_t row_bytes, Body body) const {
    const size_t most_rows = std::clamp<size_t>((800 << 10) / row_bytes, 48, 288);
    const size_t block = DivideUp(DivideUp(rows, DivideUp(rows, most_rows)), 12) * 12;
    constexpr size_t kLeastTask = 64 << 10;
    const size_t run = DivideUp(kLeastTask, std::min(block, rows) * row_bytes * config.panel);
    const size_t count = panels_.size();
    context.ForBlocks(DivideUp(rows, block) * count, run, [&](size_t begin, size_t end) {
      for (size_t task = begin; task < end; ++task) {
        const size_t first = task / count * block;
        body(first, std::min(block, rows - first), panels_[task % count]);
      }
    });
  }

 private:
  std::vector<ResultPanel> panels_;
  size_t channels_ = 0;
};

}  // namespace qonnx::cpu
