// Pooling of uint8 [images, height, width, channels]:
//
//   IntegerMaxPool(x), IntegerAveragePool(x)    over windows, with the attributes of ONNX's own
//   IntegerGlobalAveragePool(x)                 to uint8 [images, 1, 1, channels]
//   ImageMean(x)                                to float: the mean of (x - zero) * scale, summed in
//                                               the order of the pixels
//
// The averages to codes have `x_scale`, `x_zero`, `y_scale` and `y_zero`, and round as
// onnxruntime's QLinearAveragePool and QLinearGlobalAveragePool do.
#pragma once

#include "jobs/pooling.h"
#include "ops/windows.h"

namespace qonnx {

inline Average ReadAverage(const Attributes& attributes) {
  return {attributes.Float("x_scale"), attributes.Float("y_scale"),
          static_cast<int32_t>(attributes.Int("x_zero", 0, 255)),
          static_cast<int32_t>(attributes.Int("y_zero", 0, 255))};
}

inline Tensor<uint8_t> ImagesToPool(const Context& context) {
  const auto x = context.Input<uint8_t>(0);
  Require(x.shape.size() == 4, "the input must have 4 axes");
  Require(x.shape[1] > 0 && x.shape[2] > 0, "the image is empty");
  return x;
}

template <typename Output, typename Device>
void PoolWholeImages(const Context& context, const Device& device, const Average& average) {
  const auto x = ImagesToPool(context);
  Output* y = context.Output<Output>({x.shape[0], 1, 1, x.shape[3]});
  if (x.size == 0) return;
  const auto images = static_cast<size_t>(x.shape[0]), channels = static_cast<size_t>(x.shape[3]);
  const size_t pixels = x.size / images / channels;
  Require(std::is_same_v<Output, float> || pixels <= INT32_MAX / 255,
          "the image is too large for an int32 sum");
  device.Run(context, ImagePoolJob<Output>{x.data, images, pixels, channels, average, y});
}

template <typename OnDevice, typename Output>
class GlobalPool {
 public:
  using Device = OnDevice;

  explicit GlobalPool(const Attributes& attributes) {
    if constexpr (std::is_same_v<Output, float>) {
      average_.x_zero = static_cast<int32_t>(attributes.Int("zero", 0, 255));
      average_.x_scale = attributes.Float("scale");
    } else {
      average_ = ReadAverage(attributes);
    }
  }

  void Compute(const Context& context) const {
    PoolWholeImages<Output>(context, device_, average_);
  }

 private:
  Device device_;
  Average average_{};
};

template <typename OnDevice, bool kIsAverage>
class WindowPool {
 public:
  using Device = OnDevice;

  explicit WindowPool(const Attributes& attributes)
      : windows_(attributes, attributes.Ints("kernel_shape", 2, 1, Windows::kMostStep)),
        rounds_up_(attributes.Int("ceil_mode", 0, 1)),
        counts_padding_(kIsAverage && attributes.Int("count_include_pad", 0, 1)),
        average_(kIsAverage ? ReadAverage(attributes) : Average{}) {}

  void Compute(const Context& context) const {
    const auto x = ImagesToPool(context);
    const Window vertical = windows_.Padded(windows_.vertical, x.shape[1]);
    const Window horizontal = windows_.Padded(windows_.horizontal, x.shape[2]);
    // onnxruntime changes to the arithmetic of global pooling here.
    if (kIsAverage && Covers(vertical, x.shape[1]) && Covers(horizontal, x.shape[2])) {
      return PoolWholeImages<uint8_t>(context, device_, average_);
    }
    const Images images{x.data, static_cast<size_t>(x.shape[0]), Fit(vertical, x.shape[1]),
                        Fit(horizontal, x.shape[2])};
    uint8_t* y = context.Output<uint8_t>({x.shape[0], static_cast<int64_t>(images.rows.output),
                                          static_cast<int64_t>(images.columns.output), x.shape[3]});
    if (x.size == 0 || images.rows.output == 0 || images.columns.output == 0) return;
    device_.Run(context, WindowPoolJob{images, static_cast<size_t>(x.shape[3]), vertical,
                                       horizontal, kIsAverage, counts_padding_, average_, y});
  }

 private:
  static bool Covers(const Window& window, int64_t extent) {
    return window.kernel == static_cast<size_t>(extent) && window.before + window.after == 0;
  }

  Extent Fit(const Window& window, int64_t input) const {
    const auto stride = static_cast<int64_t>(window.stride);
    const int64_t end = static_cast<int64_t>(window.before) + input;
    const int64_t room =
        end + static_cast<int64_t>(window.after) - static_cast<int64_t>(window.Span());
    // onnxruntime divides towards 0. So an image that is smaller than the kernel has one window
    // if it lacks less than a stride, and none if it lacks less than two.
    int64_t output = (room + (rounds_up_ && room > 0 ? stride - 1 : 0)) / stride + 1;
    Require(output >= 0, "the image is smaller than the kernel");
    // No window starts in the padding after the image.
    if (rounds_up_ && (output - 1) * stride >= end) --output;
    return {static_cast<size_t>(input), window.before, static_cast<size_t>(output)};
  }

  Device device_;
  Windows windows_;
  bool rounds_up_, counts_padding_;
  Average average_;
};

}  // namespace qonnx
