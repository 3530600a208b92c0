// Dense and grouped convolution: by lookups or by Winograd's method where that is quicker, or else
// as a GEMM whose rows are the windows of the padded input.
#include "cpu/conv/low_bit.h"
#include "cpu/conv/reduced_weights.h"
#include "cpu/conv/winograd.h"

namespace qonnx::cpu {
namespace {

class Dense final : public Stage {
 public:
  explicit Dense(const ConvLayer& layer)
      : Stage(layer),
        reduced_(layer),
        layer_(reduced_.layer(), reduced_.factors()),
        // Without dilation and groups, a whole row of the kernel reads consecutive bytes.
        taps_per_run_(
            horizontal.dilation == 1 && layer_.panels.inputs() == inputs ? horizontal.kernel : 1),
        has_quads_(!layer.takes_words && layer_.gemm.has_quads &&
                   layer_.channels.weights_fit_bytes()),
        low_bit_(LowBit::For(layer_, taps_per_run_)) {
    parts = layer_.panels.size(), table = layer_.channels.table();
    if (!layer.takes_words && Winograd::Suits(layer_)) {
      winograd_.emplace(layer_);
      largest_that_matters_ = layer_.gemm.quads_saturate ? 254 : winograd_->LargestForBytes();
    } else {
      largest_that_matters_ = Packed(has_quads_ ? kQuads : kPairs).LargestThatMatters();
    }
    if (low_bit_) largest_that_matters_ = std::max(largest_that_matters_, LowBit::kLargestCode);
  }

  Cuts CutsFor(const Geometry& geometry) const override {
    const size_t steps = DivideUp(layer_.weights.taps * layer_.panels.inputs(), 4);
    const size_t cost = (steps + 4) * layer_.panels.vectors();
    if (winograd_ && winograd_->Choose(geometry.rows.output, geometry.columns.output, 0)) {
      return winograd_->CutsFor(geometry, cost / 2);
    }
    // Enough pixels to repay fetching the weights, and few enough to stay in the first cache.
    constexpr size_t kNearWeights = 128 << 10, kBandBytes = 24 << 10, kWholeTiles = 24;
    const size_t least = layer_.weights.Depth() * outputs > kNearWeights ? 200 : 48;
    const size_t pixels = std::max(least, kBandBytes / (inputs + outputs));
    const size_t width = geometry.columns.output;
    return {DivideUp(pixels, width), width == 1 ? kWholeTiles : 1, parts, cost};
  }

  void Run(const Band& band) const override {
    const int largest = LargestCode(band);
    if (low_bit_ && low_bit_->Cost(largest) < CostOfProducts()) {
      return low_bit_->Run(band, Windows(band, 1, taps_per_run_ * inputs), largest);
    }
    if (winograd_ && winograd_->Run(band, largest)) return;
    const std::optional<Method> quads =
        has_quads_ ? Packed(kQuads).MethodFor(largest) : std::nullopt;
    const Method method = quads.value_or(Method{kPairs, 0});
    const PackedWeights& weights = Packed(quads ? kQuads : kPairs);
    const size_t element = quads ? 1 : sizeof(int16_t);
    GemmBlock block{Windows(band, element, weights.run_bytes()), nullptr, method.short_bytes, {}};
    const uint8_t* const x = block.rows.first;
    for (size_t part = band.parts.first; part < band.parts.end; ++part) {
      const Panel& panel = layer_.panels[part];
      block.rows.first = x + panel.first_input * element, block.weights = weights.From(panel);
      layer_.Compute(band, panel, [&](const Results& results) {
        block.results = results;
        layer_.gemm.multiply[method.packing](block);
      });
    }
  }

 private:
  // For one pixel, with the smallest codes and weights.
  float CostOfProducts() const {
    constexpr float kWinogradsShare = 0.6f;
    const Packing packing = !has_quads_                  ? kPairs
                            : layer_.gemm.quads_saturate ? kShortQuads
                                                         : kQuads;
    const size_t steps = layer_.weights.Depth() / (has_quads_ ? 4 : 2) * layer_.panels.vectors();
    return steps * layer_.gemm.step_cost[packing] * (winograd_ ? kWinogradsShare : 1);
  }

  // Smaller codes allow quicker ways.
  int LargestCode(const Band& band) const {
    if (largest_that_matters_ == 0) return 255;
    const size_t count = band.x_rows.size() * band.geometry.columns.input * inputs;
    return std::max<int>(band.InputZero(layer_),
                         layer_.gemm.largest_code(band.x, count, uint8_t(largest_that_matters_)));
  }

  GemmRows Windows(const Band& band, size_t element, size_t run_bytes) const {
    const Extent &rows = band.geometry.rows, &columns = band.geometry.columns;
    const size_t height = vertical.Reach(band.rows.size());
    size_t width = horizontal.Reach(columns.output);
    // A run that is rounded up reads a little too far, with weights of 0.
    const bool is_in_place = element == 1 && run_bytes == taps_per_run_ * layer_.panels.inputs() &&
                             band.rows.first * vertical.stride >= rows.before &&
                             band.x_rows.size() == height && columns.before == 0 &&
                             width <= columns.input;
    GemmRows windows{};
    if (is_in_place) {
      windows.first = band.x, width = columns.input;
    } else if (element == 1) {
      windows.first = layer_.Padded<uint8_t>(band, height, width);
    } else {
      windows.first = layer_.Padded<int16_t>(band, height, width);
    }
    const size_t pixel = inputs * element, line = width * pixel;
    windows.count = band.rows.size() * columns.output, windows.per_line = columns.output;
    windows.step = horizontal.stride * pixel;
    windows.line_step = vertical.stride * line;
    windows.runs_down = vertical.kernel, windows.down_step = vertical.dilation * line;
    windows.runs_across = horizontal.kernel / taps_per_run_;
    windows.across_step = horizontal.dilation * pixel, windows.run_bytes = run_bytes;
    return windows;
  }

  const PackedWeights& Packed(Packing packing) const {
    const size_t taps = layer_.weights.taps, depth = layer_.panels.inputs();
    const auto read = [&](const Panel& panel, size_t channel, int16_t* to, size_t stride) {
      for (size_t tap = 0; tap < taps; ++tap) {
        layer_.panels.ReadTap(panel, channel, tap,
                              to + tap / taps_per_run_ * stride + tap % taps_per_run_ * depth);
      }
    };
    return packed_[packing].Get([&] {
      return PackedWeights(layer_.gemm, layer_.panels, packing, taps / taps_per_run_,
                           taps_per_run_ * depth, read);
    });
  }

  const ReducedWeights reduced_;
  const DenseLayer layer_;
  const size_t taps_per_run_;
  const bool has_quads_;
  const std::unique_ptr<const LowBit> low_bit_;
  Lazy<PackedWeights> packed_[2];
  std::optional<Winograd> winograd_;
  // 0 where the codes make no difference.
  int largest_that_matters_;
};

}  // namespace

std::unique_ptr<Stage> MakeDense(const ConvLayer& layer) { return std::make_unique<Dense>(layer); }

}  // namespace qonnx::cpu
