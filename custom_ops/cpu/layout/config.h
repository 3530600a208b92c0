// The microkernels that move codes, for one instruction set. Each runs on one thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qonnx::cpu {

// Some bytes of each pixel. `stride` leads from one pixel to the next.
template <typename T>
struct Strided {
  T* data;
  size_t stride;
};
using Source = Strided<const uint8_t>;
using Destination = Strided<uint8_t>;

// clip(rint(fma(slope, code, offset)), least, most), with a slope and an offset for each channel.
// Both arrays can be read a vector past their end.
struct Lines {
  const float* slopes;
  const float* offsets;
  uint8_t least, most;
};

struct LayoutConfig {
  void (*copy)(Source, Destination, size_t count, size_t pixels);
  // Takes `count` bytes from each source, in turn.
  void (*zip)(Source, Source, Destination, size_t count, size_t pixels);
  // `x` can be read a vector past its end, and is not `y`.
  void (*lines)(const uint8_t* x, uint8_t* y, size_t channels, size_t pixels, const Lines&);
};

}  // namespace qonnx::cpu
