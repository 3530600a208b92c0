// Copies between the layouts that a dense convolution takes and gives.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/conv/config.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {

inline void Interleave(const uint8_t* from, size_t plane, size_t pixels, uint8_t* to,
                       size_t channels) {
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    for (size_t c = 0; c < channels; ++c) to[pixel * channels + c] = from[c * plane + pixel];
  }
}

// Writes `rows` rows of `width` pixels of a padded image, with the channels last.
inline void CopyPadded(const ConvConfig& config, const ConvLayer& layer, const Images& images,
                       size_t image, size_t first_row, size_t rows, size_t width, uint8_t* to) {
  const size_t channels = layer.inputs, plane = images.rows.input * images.columns.input;
  const size_t before = std::min(images.columns.before, width);
  const size_t pixels = std::min(images.columns.input, width - before);
  const uint8_t* from = images.data + image * plane * channels;
  for (size_t i = 0; i < rows; ++i, to += width * channels) {
    const size_t row = first_row + i - images.rows.before;  // Wraps round above the image.
    if (row >= images.rows.input) {
      std::memset(to, layer.stage.x_zero, width * channels);
      continue;
    }
    uint8_t* inside = to + before * channels;
    std::memset(to, layer.stage.x_zero, before * channels);
    std::memset(inside + pixels * channels, layer.stage.x_zero,
                (width - before - pixels) * channels);
    const size_t first = row * images.columns.input;
    if (!layer.channels_first || channels == 1) {
      std::memcpy(inside, from + first * channels, pixels * channels);
    } else if (channels == 3) {
      config.interleave(from + first, plane, pixels, inside);
    } else {
      Interleave(from + first, plane, pixels, inside, channels);
    }
  }
}

// From pixels of `stride` floats to `channels` planes.
inline void ToPlanes(const float* from, size_t stride, size_t pixels, size_t channels, float* to,
                     size_t plane) {
  constexpr size_t kSide = 4;
  for (size_t c = 0; c < channels; c += kSide) {
    size_t pixel = 0;
    for (; c + kSide <= channels && pixel + kSide <= pixels; pixel += kSide) {
      float square[kSide][kSide];
      for (size_t i = 0; i < kSide; ++i) {
        for (size_t j = 0; j < kSide; ++j) square[j][i] = from[(pixel + i) * stride + c + j];
      }
      for (size_t j = 0; j < kSide; ++j) {
        std::memcpy(to + (c + j) * plane + pixel, square[j], sizeof square[j]);
      }
    }
    for (; pixel < pixels; ++pixel) {
      for (size_t j = c; j < std::min(c + kSide, channels); ++j) {
        to[j * plane + pixel] = from[pixel * stride + j];
      }
    }
  }
}

}  // namespace qonnx::cpu
