// Where a window lies in the images, in 32-bit arithmetic without a division.
#pragma once

#include "abi/context.h"
#include "arithmetic.h"
#include "jobs/convolution.h"

namespace qonnx::cuda {

// Indices of pixels, threads and weights stay below this, with room to round up to a tile.
inline constexpr size_t kIndexLimit = (size_t{1} << 31) - 1024;

inline size_t DivideUp(size_t count, size_t step) { return (count + step - 1) / step; }

inline uint32_t CheckedIndex(size_t count) {
  Require(count < kIndexLimit, "the tensor is too large for the CUDA kernel: use a smaller batch");
  return static_cast<uint32_t>(count);
}

// Divides numbers below 2^31 by a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(size_t divisor) : divisor_(CheckedIndex(divisor)), shift_(31) {
    while (uint64_t{1} << (shift_ - 31) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>(DivideUp(uint64_t{1} << shift_, divisor));
  }

  struct Result {
    uint32_t quotient, remainder;
  };
  QONNX_INLINE Result Divide(uint32_t number) const {
    const auto quotient = static_cast<uint32_t>(uint64_t{number} * multiplier_ >> shift_);
    return {quotient, number - quotient * divisor_};
  }
  QONNX_INLINE uint32_t value() const { return divisor_; }

 private:
  uint32_t divisor_, shift_, multiplier_;
};

struct Axis {
  int input, kernel, stride, dilation, before;
  Divisor output;

  Axis() = default;
  Axis(const Window& window, const Extent& extent)
      : input(static_cast<int>(extent.input)),
        kernel(static_cast<int>(window.kernel)),
        stride(static_cast<int>(window.stride)),
        dilation(static_cast<int>(window.dilation)),
        before(static_cast<int>(extent.before)),
        output(extent.output) {}

  QONNX_INLINE bool Holds(int at) const { return unsigned(at) < unsigned(input); }
};

// A window's first tap, which may lie in the padding.
struct Corner {
  uint32_t image;
  int row, column;
};

struct Geometry {
  Axis rows, columns;
  // Of the output, over all images.
  uint32_t pixels;

  Geometry() = default;
  Geometry(const Window& vertical, const Window& horizontal, const Images& images)
      : rows(vertical, images.rows),
        columns(horizontal, images.columns),
        pixels(CheckedIndex(images.count * images.rows.output * images.columns.output)) {}

  QONNX_INLINE Corner CornerOf(uint32_t pixel) const {
    const auto across = columns.output.Divide(pixel), down = rows.output.Divide(across.quotient);
    return {down.quotient, int(down.remainder) * rows.stride - rows.before,
            int(across.remainder) * columns.stride - columns.before};
  }

  // The input's pixel, counted over all images.
  QONNX_INLINE size_t PixelAt(uint32_t image, int row, int column) const {
    return (size_t{image} * rows.input + row) * columns.input + column;
  }
};

}  // namespace qonnx::cuda
