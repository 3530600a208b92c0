// Finds a layer's fastest tile on the GPU at hand, once for each power of two of its pixels.
#pragma once

#include <mutex>
#include <optional>

#include "jobs/convolution.h"

namespace qonnx::cuda {

class TileChoice {
 public:
  // time(tile) gives milliseconds, or nothing if that tile cannot be timed. Until one can, it is 0.
  template <typename Time>
  int For(uint32_t pixels, Time time) const {
    int power = 0;
    while (pixels >>= 1) ++power;
    const std::lock_guard<std::mutex> lock(lock_);
    std::optional<int>& choice = choices_[power];
    if (choice) return *choice;
    float least = 0;
    for (int tile = 0; tile < kGpuTileCount; ++tile) {
      const std::optional<float> own = time(tile);
      if (own && (!choice || *own < least)) choice = tile, least = *own;
    }
    return choice.value_or(0);
  }

 private:
  mutable std::mutex lock_;
  mutable std::optional<int> choices_[32];
};

}  // namespace qonnx::cuda
