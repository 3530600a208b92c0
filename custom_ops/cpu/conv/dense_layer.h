// What the direct and Winograd's way to a dense or grouped convolution share.
#pragma once

#include <cstring>
#include <mutex>
#include <optional>

#include "cpu/conv/config.h"
#include "cpu/conv/stage.h"
#include "cpu/gemm/channel_parameters.h"
#include "cpu/gemm/packed_weights.h"
#include "cpu/scratch.h"

namespace qonnx::cpu {

// Most layers never need most of their packings.
template <typename T>
class Lazy {
 public:
  template <typename Make>
  const T& Get(Make make) const {
    const std::lock_guard<std::mutex> lock(lock_);
    if (!value_) value_.emplace(make());
    return *value_;
  }

 private:
  mutable std::mutex lock_;
  mutable std::optional<T> value_;
};

struct DenseLayer : ConvLayer {
  const GemmConfig gemm = SelectConfig<GemmConfig>();
  const ConvConfig conv = SelectConfig<ConvConfig>();
  const Panels panels;
  const ChannelParameters channels;

  DenseLayer(const ConvLayer& layer, const int32_t* factors)
      : ConvLayer(layer),
        panels(weights, inputs / weights.inputs, gemm),
        channels(layer, gemm.panel_vectors * gemm.lanes, factors) {}

  // The band's input as `height` padded rows of `width` pixels, in bytes or in int16.
  template <typename T>
  const uint8_t* Padded(const Band& band, size_t height, size_t width) const {
    T* const first = Scratch<T>(kPaddedRows, {height, width, inputs});
    const Extent& columns = band.geometry.columns;
    const auto zero = static_cast<T>(band.InputZero(*this));
    const size_t line = width * inputs, before = std::min(columns.before, width) * inputs;
    const size_t inside = std::min(columns.input * inputs, line - before);
    // It wraps round above the rows that are at hand.
    size_t row = band.rows.first * vertical.stride - band.geometry.rows.before - band.x_rows.first;
    for (T* to = first; to != first + height * line && !band.is_prepared; to += line, ++row) {
      if (row >= band.x_rows.size()) {
        std::fill_n(to, line, zero);
        continue;
      }
      const size_t place = row * columns.input * inputs;
      std::fill_n(to, before, zero);
      if constexpr (sizeof(T) == 1) {
        std::memcpy(to + before, band.x + place, inside);
      } else if (takes_words) {
        // The bytes of a word need not be aligned.
        std::memcpy(to + before, band.x + 2 * place, 2 * inside);
        std::for_each(to + before, to + before + inside, [](T& code) { code ^= INT16_MIN; });
      } else {
        conv.widen(band.x + place, inside, to + before);
      }
      std::fill(to + before + inside, to + line, zero);
    }
    return reinterpret_cast<const uint8_t*>(first);
  }

  // Calls fill(results) to compute one panel of the band.
  template <typename Fill>
  void Compute(const Band& band, const Panel& panel, Fill fill) const {
    Results results = channels.ResultsOf(panel.first_channel, panel.channels, band.run_time);
    if (table) {
      results.codes = static_cast<uint8_t*>(band.y) + panel.first_channel;
      results.stride = outputs;
      return fill(results);
    }
    const size_t pixels = band.rows.size() * band.geometry.columns.output;
    results.stride = panel.vectors * gemm.lanes;
    results.sums = Scratch<int32_t>(kSums, {pixels, results.stride});
    fill(results);
    StoreFloats(conv, *this, band, panel.first_channel, results);
  }

  // Of reading one vector of weights, in the units of GemmConfig::step_cost.
  float FetchCost(size_t vectors) const {
    constexpr size_t kNearBytes = 256 << 10;
    return gemm.lanes * (vectors * gemm.lanes * 4 > kNearBytes ? 0.45f : 0.1f);
  }
};

}  // namespace qonnx::cpu
