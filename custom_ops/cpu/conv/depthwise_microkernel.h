// A depthwise convolution. Each input row is first spread out such that a lane holds neighbouring
// pixels of one channel; one instruction then takes two or four taps of any kernel.
#pragma once

#include "cpu/conv/config.h"
#include "cpu/gemm/requantizer.h"

namespace qonnx::cpu {
namespace {

template <typename On, Packing kPacking, size_t kVectors>
class DepthwiseMicrokernel {
  static constexpr size_t kTaps = kPacking == kQuads ? 4 : 2, kPosition = kVectors * kWidth;
  static constexpr int kBits = 32 / kTaps;

 public:
  explicit DepthwiseMicrokernel(const DepthwiseBlock& block)
      : block_(block),
        positions_((block.across.outputs - 1) * block.across.stride + block.across.kernel),
        slot_size_(positions_ * kPosition),
        ring_size_(block.down.kernel * slot_size_) {}

  void Run() const {
    const DepthwiseAxis& down = block_.down;
    Results results = block_.results;
    size_t oldest = 0, next_row = 0;
    for (size_t row = 0; row < down.outputs; ++row) {
      if (next_row < row * down.stride) next_row = row * down.stride;
      for (; next_row < row * down.stride + down.kernel; ++next_row) {
        Spread(next_row - down.before, block_.ring + oldest);
        oldest = After(oldest);
      }
      if (results.sums) {
        results.sums = block_.results.sums + row * block_.y_step;
      } else {
        results.codes = block_.results.codes + row * block_.y_step;
      }
      if (block_.across.stride == 1) {
        Pixels(1, oldest, results);
      } else if (block_.across.stride == 2) {
        Pixels(2, oldest, results);
      } else {
        Pixels(block_.across.stride, oldest, results);
      }
    }
  }

 private:
  QONNX_INLINE size_t After(size_t slot) const {
    return slot + slot_size_ == ring_size_ ? 0 : slot + slot_size_;
  }

  // Position p gets the padded pixels that end with p. `row` wraps round above the image.
  QONNX_INLINE void Spread(size_t row, int32_t* to) const {
    const DepthwiseAxis& across = block_.across;
    const int32_t* const end = to + slot_size_;
    const I padding = On::Repeat(static_cast<int32_t>(uint32_t{block_.x_zero} << (32 - kBits)));
    I lanes[kVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) lanes[v] = padding;
    const auto push = [&](const uint8_t* pixel, bool is_inside) QONNX_LAMBDA {
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        const I top = is_inside ? On::template Widen<32 - kBits>(pixel + v * kWidth) : padding;
        lanes[v] = On::template ShiftIn<kBits>(lanes[v], top);
        On::StoreInts(to + v * kWidth, lanes[v]);
      }
      to += kPosition;
    };
    if (row < block_.down.inside && across.inside > 0) {
      for (size_t left = across.before; left > 0; --left) push(nullptr, false);
      const uint8_t* const x = block_.x + row * block_.down.x_step;
      const size_t step = across.x_step, all = across.inside * step;
      const auto room = static_cast<size_t>(block_.x_end - x);
      const size_t safe = Least(all, room < kPosition ? 0 : room - kPosition + 1);
      size_t at = 0;
      for (; at < safe; at += step) push(x + at, true);
      // Here, whole vectors would reach past the tensor.
      for (uint8_t last[kPosition] = {}; at < all; at += step) {
        CopyShort<kPosition>(last, x + at, block_.results.channels);
        push(last, true);
      }
    }
    while (to != end) push(nullptr, false);
  }

  QONNX_INLINE void Pixels(size_t stride, size_t oldest, const Results& results) const {
    // Enough sums to hide the latency. It also divides the usual widths, 224 down to 7.
    constexpr size_t kRun = 7;
    const size_t width = block_.across.outputs;
    size_t pixel = 0;
    for (; pixel + kRun <= width; pixel += kRun) Tile<kRun>(stride, oldest, pixel, results);
    for (; pixel + 2 <= width; pixel += 2) Tile<2>(stride, oldest, pixel, results);
    if (pixel < width) Tile<1>(stride, oldest, pixel, results);
  }

  template <size_t kPixels>
  QONNX_INLINE void Tile(size_t stride, size_t oldest, size_t pixel, const Results& results) const {
    I sums[kPixels][kVectors];
    QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        sums[i][v] = On::LoadInts(results.bias + v * kWidth);
      }
    }
    // Only the first group of taps can be short, so the groups end at these positions.
    const size_t kernel = block_.across.kernel, first = (kernel - 1) % kTaps;
    const int32_t* const ring = block_.ring + (pixel * stride + first) * kPosition;
    const int32_t* weights = block_.weights;
    size_t slot = oldest;
    do {
      const int32_t* spread = ring + slot;
      size_t tap = first;
      do {
        QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
          const I w = On::LoadInts(weights + v * kWidth);
          QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
            const I codes = On::LoadInts(spread + i * stride * kPosition + v * kWidth);
            if constexpr (kPacking == kQuads) {
              sums[i][v] = On::AddQuads(sums[i][v], codes, w);
            } else {
              sums[i][v] = On::AddPairs(sums[i][v], w, codes);
            }
          }
        }
        weights += kDepthwiseVectors * kWidth, spread += kTaps * kPosition;
      } while ((tap += kTaps) < kernel);
    } while ((slot = After(slot)) != oldest);
    StoreTile(sums, results, pixel);
  }

  // A copy cannot alias the output.
  const DepthwiseBlock block_;
  const size_t positions_, slot_size_, ring_size_;
};

template <Packing kPacking>
void Depthwise(const DepthwiseBlock& block) {
  WithConstant<kDepthwiseVectors>((block.results.channels + kWidth - 1) / kWidth, [&](auto count) {
    DepthwiseMicrokernel<Isa, kPacking, count>(block).Run();
  });
}

}  // namespace
}  // namespace qonnx::cpu
