// Sums of floats over pixels or other middle axes, in another order than onnxruntime's.
//
//   ReduceAxes(x): over `count` axes from `first`, the sum, the mean or the L2 norm, by `kind`.
//   GroupMoments(x, gain, bias): the scale and the shift, for each image and channel, with which
//       x * scale + shift is a GroupNorm. `gain` and `bias` have a value for each group.
#pragma once

#include <cmath>
#include <numeric>

#include "cpu/device.h"
#include "cpu/formula/config.h"

namespace qonnx {

inline size_t SizeOfAxes(const Shape& shape, size_t first, size_t end) {
  return std::accumulate(shape.begin() + first, shape.begin() + end, size_t{1}, std::multiplies());
}

class ReduceAxes {
  enum Kind { kSum, kMean, kL2 };

 public:
  using Device = cpu::Device;

  explicit ReduceAxes(const Attributes& attributes)
      : first_(attributes.Int("first", 0, 64)),
        end_(first_ + attributes.Int("count", 1, 64)),
        kind_(Kind(attributes.Int("kind", kSum, kL2))),
        keeps_axes_(attributes.Int("keepdims", 0, 1)) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    Require(end_ <= x.shape.size(), "the input has too few axes");
    Shape shape = x.shape;
    std::fill(shape.begin() + first_, shape.begin() + end_, 1);
    if (!keeps_axes_) shape.erase(shape.begin() + first_, shape.begin() + end_);
    float* const y = context.Output<float>(shape);
    const size_t outer = SizeOfAxes(x.shape, 0, first_), rows = SizeOfAxes(x.shape, first_, end_);
    const size_t width = SizeOfAxes(x.shape, end_, x.shape.size());
    if (outer * width == 0) return;
    context.ForBlocks(outer, (32 << 10) / (rows * width + 1) + 1, [&](size_t begin, size_t end) {
      std::fill(y + begin * width, y + end * width, 0.0f);
      for (size_t i = begin; i < end; ++i) {
        float* const to = y + i * width;
        config_.add_columns(x.data + i * rows * width, rows, width, nullptr,
                            kind_ == kL2 ? nullptr : to, kind_ == kL2 ? to : nullptr);
      }
      for (size_t i = begin * width; kind_ != kSum && i < end * width; ++i) {
        y[i] = kind_ == kL2 ? std::sqrt(y[i]) : y[i] / static_cast<float>(rows);
      }
    });
  }

 private:
  const cpu::FormulaConfig config_ = cpu::SelectConfig<cpu::FormulaConfig>();
  size_t first_, end_;
  Kind kind_;
  bool keeps_axes_;
};

class GroupMoments {
 public:
  using Device = cpu::Device;

  explicit GroupMoments(const Attributes& attributes)
      : epsilon_(attributes.Float("epsilon")), has_pixels_(attributes.Int("channels_last", 0, 1)) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0), gain = context.Input<float>(1),
               bias = context.Input<float>(2);
    Require(x.shape.size() >= 3, "the input must have 3 axes or more");
    const size_t axis = has_pixels_ ? x.shape.size() - 1 : 1, groups = gain.size;
    const size_t images = x.shape[0], channels = x.shape[axis];
    Require(groups && bias.size == groups && channels % groups == 0,
            "there must be a gain and a bias for each group of channels");
    Shape shape(x.shape.size(), 1);
    shape[0] = x.shape[0], shape[axis] = x.shape[axis];
    float *const scale = context.Output<float>(shape), *const shift =
                                                           context.Output<float>(shape, 1);
    if (images * channels == 0) return;
    const size_t pixels = x.size / (images * channels), members = channels / groups;
    context.ForEach(images, [&](size_t image) {
      const float* const first = x.data + image * pixels * channels;
      const auto moments = has_pixels_ ? OfPixels(first, pixels, channels, members)
                                       : OfPlanes(first, pixels * members, groups);
      for (size_t group = 0; group < groups; ++group) {
        const auto [pivot, sum, square] = moments[group];
        const double count = double(pixels) * members, offset = sum / count;
        const double variance = std::max(square / count - offset * offset, 0.0);
        const double factor = gain.data[group] / std::sqrt(variance + epsilon_);
        const size_t at = image * channels + group * members;
        std::fill_n(scale + at, members, float(factor));
        if (shift)
          std::fill_n(shift + at, members, float(bias.data[group] - (pivot + offset) * factor));
      }
    });
  }

 private:
  // Of the values less one of them, so that a large mean does not cancel the variance's digits.
  struct Moments {
    float pivot;
    double sum, square;
  };

  // Each of `moments` gets `members` neighbouring columns.
  void AddColumns(const float* x, size_t rows, size_t width, size_t members,
                  Moments* moments) const {
    constexpr size_t kRows = 1024;
    std::vector<float> pivots(width), sums(2 * width);
    for (size_t c = 0; c < width; ++c) pivots[c] = moments[c / members].pivot;
    for (size_t row = 0; row < rows; row += kRows) {
      std::fill(sums.begin(), sums.end(), 0.0f);
      config_.add_columns(x + row * width, std::min(kRows, rows - row), width, pivots.data(),
                          sums.data(), sums.data() + width);
      for (size_t c = 0; c < width; ++c) {
        moments[c / members].sum += sums[c], moments[c / members].square += sums[width + c];
      }
    }
  }

  std::vector<Moments> OfPixels(const float* x, size_t pixels, size_t channels,
                                size_t members) const {
    std::vector<Moments> moments(channels / members);
    for (size_t i = 0; pixels && i < moments.size(); ++i) {
      moments[i].pivot = x[pixels / 2 * channels + i * members];
    }
    AddColumns(x, pixels, channels, members, moments.data());
    return moments;
  }

  std::vector<Moments> OfPlanes(const float* x, size_t size, size_t groups) const {
    constexpr size_t kWidth = 32;
    const size_t rest = size % kWidth;
    std::vector<Moments> moments(groups);
    for (size_t i = 0; size && i < groups; ++i, x += size) {
      moments[i].pivot = x[size / 2];
      AddColumns(x, size / kWidth, kWidth, kWidth, &moments[i]);
      if (rest) AddColumns(x + size - rest, 1, rest, rest, &moments[i]);
    }
    return moments;
  }

  const cpu::FormulaConfig config_ = cpu::SelectConfig<cpu::FormulaConfig>();
  float epsilon_;
  bool has_pixels_;
};

}  // namespace qonnx
