// Dense convolution as an indirect GEMM. Each task pads its own input rows, and points the GEMM at
// each output pixel's window in them.
#include <optional>

#include "cpu/conv/layouts.h"
#include "cpu/conv/tasks.h"
#include "cpu/gemm/gemm.h"

namespace qonnx::cpu {
namespace {

class Dense final : public Convolution {
 public:
  // Without dilation, a whole row of the kernel reads consecutive bytes.
  explicit Dense(const ConvLayer& layer)
      : layer_(layer),
        gemm_(layer.weights, layer.stage,
              layer.horizontal.dilation == 1 ? layer.horizontal.kernel : 1) {
    if (layer.table) lookup_.emplace(pointwise_, layer.table);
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
      CopyPadded(config_, layer_, images, task.image, task.first_row * vertical.stride, height,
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

    const GemmRows rows{windows.data(), pixels, run_starts.data(),
                        gemm_.PackingFor(x, height * width * inputs)};
    const size_t panel_width = layout_.most_panel_channels;
    const Buffer<float> floats = lookup_ ? Buffer<float>() : Buffer<float>({pixels, panel_width});
    for (size_t panel = task.first_part; panel < task.end_part; ++panel) {
      const size_t first = layout_.FirstChannel(panel);
      if (lookup_) {
        const size_t at = (task.image * plane + first_pixel) * outputs + first;
        gemm_.Multiply(rows, panel, static_cast<uint8_t*>(y) + at, outputs);
      } else {
        gemm_.Multiply(rows, panel, floats.data(), panel_width);
        float* to = static_cast<float*>(y) + (task.image * outputs + first) * plane + first_pixel;
        ToPlanes(floats.data(), panel_width, pixels, layout_.Channels(panel), to, plane);
      }
    }
  }

  const ConvConfig config_ = SelectConfig<ConvConfig>();
  const PointwiseKernels pointwise_;
  const ConvLayer layer_;
  const Gemm gemm_;
  const GemmLayout& layout_ = gemm_.layout();
  // Empty for a float result.
  std::optional<Lookup> lookup_;
};

}  // namespace

std::unique_ptr<Convolution> MakeDense(const ConvLayer& layer) {
  return std::make_unique<Dense>(layer);
}

}  // namespace qonnx::cpu
