// The commonest depthwise convolution by Arm's sdot, with no ring: a lane holds one column of the
// window, which is added at once to each output that reads it.
#pragma once

#include "cpu/conv/config.h"
#include "cpu/gemm/requantizer.h"
#include "cpu/isa/neon_dots.h"

namespace qonnx::cpu {
namespace {

class NeonDepthwise3x3 {
  static constexpr size_t kSide = 3, kVectors = 4;
  using Vectors = I[kVectors];
  using Sums = I[1][kVectors];

 public:
  static bool Suits(const DepthwiseBlock& block) {
    return block.down.kernel == kSide && block.across.kernel == kSide && block.across.stride <= 2 &&
           block.results.channels == kBytes;
  }

  // `bias` is that for flipped codes.
  template <size_t kStride>
  static __attribute__((noinline)) void Run(const DepthwiseBlock& block, const int32_t* bias) {
    Vectors left, middle, right;
    ToColumns(block.weights, left, middle, right);
    const auto padding = As<Bytes>(vdupq_n_u8(block.x_zero));
    Results results = block.results;
    results.sums = nullptr, results.factors = nullptr, results.channels = kBytes;
    for (size_t row = 0; row < block.down.outputs; ++row) {
      Columns columns(block, row, padding);
      Vectors column;
      const auto add = [&](Sums& sums, const Vectors& weights) QONNX_LAMBDA {
        QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
          sums[0][v] = NeonDot::AddSigned(sums[0][v], column[v], weights[v]);
        }
      };
      const auto start = [&](Sums& sums) QONNX_LAMBDA {
        QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
          sums[0][v] = Isa::LoadInts(bias + v * kWidth);
        }
        add(sums, left);
      };
      // Stores one output, and starts a later one in its registers.
      const auto finish = [&](Sums& sums) QONNX_LAMBDA {
        add(sums, right), StoreTile(sums, results, 0), start(sums);
        results.codes += results.stride;
      };
      results.codes = block.results.codes + row * block.y_step;
      size_t count = block.across.outputs;
      Sums even, odd;
      columns.Next(column), start(even);
      if constexpr (kStride == 2) {
        for (; count > 0; --count) {
          columns.Next(column), add(even, middle), columns.Next(column), finish(even);
        }
      } else {
        columns.Next(column), add(even, middle), start(odd);
        for (; count > 0; count -= 2) {
          columns.Next(column), add(odd, middle), finish(even);
          if (count == 1) break;
          columns.Next(column), add(even, middle), finish(odd);
        }
      }
    }
  }

 private:
  // The padded input under one row of outputs, from left to right.
  class Columns {
   public:
    QONNX_INLINE Columns(const DepthwiseBlock& block, size_t row, const Bytes& padding)
        : padding_(padding), column_(0 - block.across.before), inside_(block.across.inside) {
      QONNX_UNROLLED for (size_t i = 0; i < kSide; ++i) {
        // It wraps round above the image, as `column_` does before it.
        const size_t line = row * block.down.stride + i - block.down.before;
        const bool is_inside = line < block.down.inside;
        next_[i] = is_inside ? block.x + line * block.down.x_step
                             : reinterpret_cast<const uint8_t*>(&padding);
        step_[i] = is_inside ? block.across.x_step : 0;
      }
    }

    QONNX_INLINE void Next(Vectors& column) {
      uint8x16_t codes[kSide];
      if (__builtin_expect(column_++ < inside_, 1)) {
        QONNX_UNROLLED for (size_t i = 0; i < kSide; ++i) {
          codes[i] = As<uint8x16_t>(NeonDot::Flip(Whole<I>(next_[i]))), next_[i] += step_[i];
        }
      } else {
        codes[0] = codes[1] = codes[2] = As<uint8x16_t>(NeonDot::Flip(As<I>(padding_)));
      }
      ToLanes(SideBySide(codes[0], codes[1]), SideBySide(codes[2], codes[2]), column);
    }

   private:
    const Bytes& padding_;
    const uint8_t* next_[kSide];
    size_t step_[kSide], column_, inside_;
  };

  // Each lane of the weights is a 0 and then a row. Each lane of a column gets its 0 last.
  static QONNX_INLINE void ToColumns(const int32_t* weights, Vectors& left, Vectors& middle,
                                     Vectors& right) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      const auto row = [&](size_t i) {
        return Whole<uint8x16_t>(weights + i * kBytes + v * kWidth);
      };
      const uint8x16_t zero = vdupq_n_u8(0);
      const auto upper_even = As<uint16x8_t>(vtrn1q_u8(row(0), row(1)));
      const auto upper_odd = As<uint16x8_t>(vtrn2q_u8(row(0), row(1)));
      const auto lower_even = As<uint16x8_t>(vtrn1q_u8(row(2), zero));
      const auto lower_odd = As<uint16x8_t>(vtrn2q_u8(row(2), zero));
      left[v] = As<I>(vtrn1q_u16(upper_odd, lower_odd));
      middle[v] = As<I>(vtrn2q_u16(upper_even, lower_even));
      right[v] = As<I>(vtrn2q_u16(upper_odd, lower_odd));
    }
  }
};

}  // namespace
}  // namespace qonnx::cpu
