// Dense convolution. Each task pads its own input rows, and reads its windows in place.
#include <optional>

#include "cpu/conv/dense_weights.h"
#include "cpu/conv/layouts.h"
#include "cpu/conv/tasks.h"

namespace qonnx::cpu {
namespace {

class Dense final : public Convolution {
 public:
  explicit Dense(const Layer& layer)
      : layer_(layer), layout_(layer, kernels_), channels_(layer, kernels_.lanes) {
    if (layer.table) lookup_.emplace(kernels_, layer.table);
    if (kernels_.convolution[kQuads].dense && channels_.weights_fit_bytes()) {
      quads_.emplace(layer, layout_, kQuads);
    }
  }

  void Run(const Context& context, const Images& given, void* y) const override {
    Images images = given;
    const bool in_place = IsPointwise(images);
    if (in_place) {
      // Any run of pixels will do as a task, also across images if the channels stay last.
      const size_t merged = lookup_ ? images.count : 1;
      const size_t pixels = merged * images.rows.input * images.columns.input;
      images = {images.data, images.count / merged, {pixels, 0, pixels}, {1, 0, 1}};
    }
    // Enough pixels to repay fetching the weights, and few enough to stay in the cache.
    constexpr size_t kLeastPixels = 192, kTaskBytes = 24 << 10, kWholeTiles = 24;
    const size_t pixels = std::max(kLeastPixels, kTaskBytes / (layer_.inputs + layer_.outputs));
    size_t rows = EvenRows(images.rows.output, DivideUp(pixels, images.columns.output));
    if (in_place) rows = DivideUp(rows, kWholeTiles) * kWholeTiles;
    const size_t cost = (layout_.Quads() + 8) * DivideUp(layout_.vectors, layout_.panels);
    RunTasks(context, images, {rows, layout_.panels, cost}, layer_.outputs,
             lookup_ ? static_cast<uint8_t*>(y) : nullptr, lookup_ ? &*lookup_ : nullptr,
             [&](const Task& task) { RunTask(images, task, in_place, y); });
  }

 private:
  bool IsPointwise(const Images& images) const {
    const auto is_plain = [](const Window& window, const Extent& extent) {
      return window.kernel == 1 && window.stride == 1 && extent.output == extent.input;
    };
    return !layer_.channels_first && layer_.inputs % 4 == 0 &&
           is_plain(layer_.vertical, images.rows) && is_plain(layer_.horizontal, images.columns);
  }

  // The faster packing wherever it is exact for these very codes.
  Packing Choose(const uint8_t* x, size_t count) const {
    if (!quads_) return kPairs;
    const int safe = kernels_.quads_saturate ? quads_->LargestSafeCode() : 255;
    return safe >= 255 || kernels_.largest(x, count) <= safe ? kQuads : kPairs;
  }

  const DenseWeights& WeightsFor(Packing packing) const {
    if (packing == kQuads) return *quads_;
    std::call_once(pairs_made_, [&] { pairs_.emplace(layer_, layout_, kPairs); });
    return *pairs_;
  }

  void RunTask(const Images& images, const Task& task, bool in_place, void* y) const {
    const Window &vertical = layer_.vertical, &horizontal = layer_.horizontal;
    const size_t inputs = layer_.inputs, outputs = layer_.outputs, columns = images.columns.output;
    const size_t height = vertical.Reach(task.rows), width = horizontal.Reach(columns);
    const size_t plane = images.rows.output * columns, pixels = task.rows * columns;
    const size_t first_pixel = task.first_row * columns;

    Buffer<uint8_t> padded;
    if (!in_place) {
      // The last run of a window is rounded up to four bytes, whose weights are 0.
      constexpr size_t kSlack = 3;
      padded = Buffer<uint8_t>({height, width, inputs}, kSlack);
      std::memset(&padded[padded.size() - kSlack], 0, kSlack);
      CopyPadded(kernels_, layer_, images, task.image, task.first_row * vertical.stride, height,
                 width, padded.data());
    }
    const uint8_t* x =
        in_place ? images.data + (task.image * plane + first_pixel) * inputs : padded.data();
    const Buffer<const uint8_t*> windows({pixels});
    for (size_t row = 0; row < task.rows; ++row) {
      const uint8_t* first = x + row * vertical.stride * width * inputs;
      for (size_t column = 0; column < columns; ++column) {
        windows[row * columns + column] = first + column * horizontal.stride * inputs;
      }
    }
    std::vector<size_t> run_starts(layout_.runs);
    for (size_t run = 0; run < layout_.runs; ++run) {
      const size_t tap = run * layout_.taps_per_run;
      const size_t row = tap / horizontal.kernel, column = tap % horizontal.kernel;
      run_starts[run] = (row * vertical.dilation * width + column * horizontal.dilation) * inputs;
    }

    const Packing packing = Choose(x, height * width * inputs);
    const ConvolutionLoops& loops = kernels_.convolution[packing];
    const DenseWeights& weights = WeightsFor(packing);
    const size_t panel_width = kernels_.dense_vectors * layout_.lanes;
    const Buffer<float> floats = lookup_ ? Buffer<float>() : Buffer<float>({pixels, panel_width});
    DenseBlock block{windows.data(),
                     pixels,
                     run_starts.data(),
                     layout_.runs,
                     layout_.run_bytes,
                     nullptr,
                     0,
                     0,
                     channels_.requantization(),
                     floats.data(),
                     panel_width};
    for (size_t panel = task.first_part; panel < task.end_part; ++panel) {
      const size_t vector = layout_.FirstVector(panel), first = vector * layout_.lanes;
      block.weights = weights.From(vector);
      block.first_channel = first;
      block.channels = std::min(layout_.FirstVector(panel + 1) * layout_.lanes, outputs) - first;
      if (lookup_) {
        block.y = static_cast<uint8_t*>(y) + (task.image * plane + first_pixel) * outputs + first;
        block.y_stride = outputs;
        loops.dense(block);
      } else {
        loops.dense_to_floats(block);
        float* to = static_cast<float*>(y) + (task.image * outputs + first) * plane + first_pixel;
        ToPlanes(floats.data(), panel_width, pixels, block.channels, to, plane);
      }
    }
  }

  const Kernels kernels_ = SelectKernels();
  const Layer layer_;
  const DenseLayout layout_;
  const Channels channels_;
  // Empty for a float result.
  std::optional<Lookup> lookup_;
  std::optional<DenseWeights> quads_;
  mutable std::optional<DenseWeights> pairs_;
  mutable std::once_flag pairs_made_;
};

}  // namespace

std::unique_ptr<Convolution> MakeDense(const Layer& layer) {
  return std::make_unique<Dense>(layer);
}

}  // namespace qonnx::cpu
