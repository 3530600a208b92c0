// A depthwise convolution. Each input row is first spread out such that a lane holds neighbouring
// pixels of one channel; one instruction then takes two or four taps of any kernel.
#pragma once

#include "cpu/conv/config.h"
#include "cpu/gemm/requantizer.h"

namespace qonnx::cpu {

template <typename Isa, Packing kPacking>
class DepthwiseMicrokernel {
  using I = typename Isa::I;
  static constexpr size_t kWidth = Isa::kWidth;
  static constexpr size_t kTaps = kPacking == kQuads ? 4 : 2;
  static constexpr int kBits = 32 / kTaps;

 public:
  // Reads whole vectors of channels. Position p holds the padded pixels that end with p.
  static void Spread(const DepthwiseInput& input) {
    const DepthwiseInput row = input;  // A local copy cannot alias the output.
    const I padding = Isa::Repeat(static_cast<int32_t>(uint32_t{row.x_zero} << (32 - kBits)));
    const size_t start = row.before < row.positions ? row.before : row.positions;
    const size_t end = start + row.width < row.positions ? start + row.width : row.positions;
    for (size_t phase = 0; phase < row.dilation; ++phase) {
      I lanes = padding;
      size_t p = phase;
      const auto push = [&](I pixel) __attribute__((always_inline)) {
        lanes = Isa::template ShiftIn<kBits>(lanes, pixel);
        Isa::StoreInts(row.spread + p * kWidth, lanes);
        p += row.dilation;
      };
      while (p < start) push(padding);
      while (p < end) push(Isa::template Widen<32 - kBits>(row.x + (p - start) * row.x_stride));
      while (p < row.positions) push(padding);
    }
  }

  static void Run(const DepthwiseOutput& output) {
    const DepthwiseOutput row = output;
    const Requantizer<Isa, uint8_t> requantizer(row.requantization, row.first_channel);
    if (row.stride == 1) return Pixels(row, 1, requantizer);
    if (row.stride == 2) return Pixels(row, 2, requantizer);
    Pixels(row, row.stride, requantizer);
  }

 private:
  static QONNX_INLINE void Pixels(const DepthwiseOutput& row, size_t stride,
                                  const Requantizer<Isa, uint8_t>& requantizer) {
    // Enough accumulators to hide the latency. It also divides the usual widths, 224 down to 7.
    constexpr size_t kRun = 7;
    size_t pixel = 0;
    for (; pixel + kRun <= row.width; pixel += kRun) Tile<kRun>(row, stride, pixel, requantizer);
    for (; pixel + 3 <= row.width; pixel += 3) Tile<3>(row, stride, pixel, requantizer);
    for (; pixel < row.width; ++pixel) Tile<1>(row, stride, pixel, requantizer);
  }

  template <size_t kPixels>
  static QONNX_INLINE void Tile(const DepthwiseOutput& row, size_t stride, size_t pixel,
                                const Requantizer<Isa, uint8_t>& requantizer) {
    I sums[kPixels];
    QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
      sums[i] = Isa::LoadInts(row.requantization.bias + row.first_channel);
    }
    size_t tap = 0;
    do {
      const I weights = Isa::LoadInts(row.weights + tap * kWidth);
      const int32_t* spread = row.taps[tap] + pixel * stride * kWidth;
      QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
        const I codes = Isa::LoadInts(spread + i * stride * kWidth);
        if constexpr (kPacking == kQuads) {
          sums[i] = Isa::AddQuads(sums[i], codes, weights);
        } else {
          sums[i] = Isa::AddPairs(sums[i], weights, codes);
        }
      }
    } while (++tap != row.tap_count);
    uint8_t* y = row.y + pixel * row.y_stride + row.first_channel;
    QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
      requantizer.Store(y + i * row.y_stride, sums[i], row.channels);
    }
  }
};

}  // namespace qonnx::cpu
