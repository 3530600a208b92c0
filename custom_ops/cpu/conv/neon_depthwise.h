// A depthwise convolution by Arm's sdot. It fills the ring of depthwise_microkernel.h, but for 16
// channels and two positions at a time, since NEON interleaves bytes quicker than it widens them.
#pragma once

#include "cpu/conv/neon_depthwise_3x3.h"

namespace qonnx::cpu {
namespace {

class NeonDepthwise {
 public:
  static constexpr size_t kVectors = 4, kTaps = 4, kPosition = kVectors * kWidth;

  static void Run(const DepthwiseBlock& block) {
    const NeonDepthwise kernel(block);
    if (!NeonDepthwise3x3::Suits(block)) return kernel.Rows();
    if (block.across.stride == 1) return NeonDepthwise3x3::Run<1>(block, kernel.bias_);
    NeonDepthwise3x3::Run<2>(block, kernel.bias_);
  }

 private:
  explicit NeonDepthwise(const DepthwiseBlock& block)
      : block_(block),
        positions_((block.across.outputs - 1) * block.across.stride + block.across.kernel),
        slot_size_(positions_ * kPosition),
        ring_size_(block.down.kernel * slot_size_),
        row_weights_((block.across.kernel + kTaps - 1) / kTaps * kPosition) {
    // The bias makes up for flipping the codes.
    I of_zeros[kVectors] = {};
    const int32_t* const end = block.weights + block.down.kernel * row_weights_;
    for (const int32_t* w = block.weights; w != end; w += kPosition) {
      for (size_t v = 0; v < kVectors; ++v) {
        const I weights = Isa::LoadInts(w + v * kWidth);
        of_zeros[v] = NeonDot::AddSigned(of_zeros[v], weights, NeonDot::Flip(I{}));
      }
    }
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      const size_t c = v * kWidth;
      Isa::StoreInts(bias_ + c, Isa::LoadInts(block.results.bias + c) - of_zeros[v]);
    }
  }

  void Rows() const {
    const DepthwiseAxis& down = block_.down;
    const size_t stride = block_.across.stride;
    int32_t* oldest = block_.ring;
    uint8_t* y = block_.results.codes;
    for (size_t row = 0, next_row = 0; row < down.outputs; ++row, y += block_.y_step) {
      if (next_row < row * down.stride) next_row = row * down.stride;
      for (; next_row < row * down.stride + down.kernel; ++next_row) {
        const size_t from = next_row - down.before;
        stride == 2 ? Spread<false>(from, oldest) : Spread<true>(from, oldest);
        oldest = After(oldest, block_.ring + ring_size_);
      }
      stride == 1 ? Row<1>(oldest, y) : stride == 2 ? Row<2>(oldest, y) : Row<0>(oldest, y);
    }
  }

  QONNX_INLINE int32_t* After(int32_t* slot, const int32_t* end) const {
    slot += slot_size_;
    return slot == end ? slot - ring_size_ : slot;
  }

  // Stores the position whose pixels are `pair` and `next`, and moves on to `next`.
  static QONNX_INLINE void Push(SideBySide& pair, const SideBySide& next, int32_t* to) {
    I lanes[kVectors];
    ToLanes(pair, next, lanes);
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) Isa::StoreInts(to + v * kWidth, lanes[v]);
    pair = next;
  }

  // Position p gets the padded pixels that end with p. A stride of 2 reads only every other one,
  // counted from the last. `row` wraps round above the image.
  template <bool kNeedsAll>
  __attribute__((noinline)) void Spread(size_t row, int32_t* to) const {
    const DepthwiseAxis& across = block_.across;
    const I padding = NeonDot::Flip(As<I>(vdupq_n_u8(block_.x_zero)));
    if (row >= block_.down.inside || across.inside == 0) {
      std::memset(to, block_.x_zero ^ 128, slot_size_ * sizeof *to);
      return;
    }
    const uint8_t* const x = block_.x + row * block_.down.x_step;
    const size_t step = across.x_step, all = across.inside * step;
    // From here on, a whole vector would reach past the tensor.
    const auto room = static_cast<size_t>(block_.x_end - x);
    const size_t safe = Least(all, room < kPosition ? 0 : room - kPosition + 1);
    // `at` wraps round before the image.
    const auto pixel = [&](size_t at) QONNX_LAMBDA {
      if (at >= all) return padding;
      if (__builtin_expect(at < safe, 1)) return NeonDot::Flip(Whole<I>(x + at));
      uint8_t part[kPosition] = {};
      CopyShort(part, x + at, block_.results.channels);
      return NeonDot::Flip(Whole<I>(part));
    };
    const int32_t* const end = to + slot_size_;
    size_t at = 0 - across.before * step;
    I last = padding;
    SideBySide first(padding, padding), second = first;
    if (positions_ % 2) {
      last = pixel(at), at += step;
      Push(second, SideBySide(padding, last), to), to += kPosition;
    }
    const auto push = [&](I a, I b) QONNX_LAMBDA {
      if constexpr (kNeedsAll) Push(first, SideBySide(last, a), to);
      Push(second, SideBySide(a, b), to + kPosition);
      last = b, to += 2 * kPosition, at += 2 * step;
    };
    const size_t both_safe = safe < step ? 0 : safe - step;
    while (true) {
      while (at < both_safe) {
        push(NeonDot::Flip(Whole<I>(x + at)), NeonDot::Flip(Whole<I>(x + step + at)));
      }
      if (to == end) return;
      push(pixel(at), pixel(at + step));
    }
  }

  // A constant stride makes constant offsets. 0 stands for any other.
  template <size_t kStride>
  __attribute__((noinline)) void Row(int32_t* oldest, uint8_t* y) const {
    const size_t width = block_.across.outputs, step = block_.results.stride;
    size_t pixel = 0;
    if constexpr (kStride > 0) {
      for (; pixel + 4 <= width; pixel += 4) Tile<4>(kStride, oldest, pixel, y + pixel * step);
      if (pixel + 3 == width) return Tile<3>(kStride, oldest, pixel, y + pixel * step);
      if (pixel + 2 == width) return Tile<2>(kStride, oldest, pixel, y + pixel * step);
    }
    for (; pixel < width; ++pixel) Tile<1>(block_.across.stride, oldest, pixel, y + pixel * step);
  }

  template <size_t kPixels>
  QONNX_INLINE void Tile(size_t stride, int32_t* oldest, size_t pixel, uint8_t* y) const {
    I sums[kPixels][kVectors];
    QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[i][v] =
          Isa::LoadInts(bias_ + v * kWidth);
    }
    const size_t kernel = block_.across.kernel;
    const int32_t* weights = block_.weights;
    // Only the first group of taps can be short, so the groups end at these positions.
    size_t tap = (kernel - 1) % kTaps;
    do {
      const size_t offset = (pixel * stride + tap) * kPosition;
      int32_t* spread = oldest + offset;
      const int32_t *const first = spread, *of_row = weights;
      do {
        const int32x4x4_t w = vld1q_s32_x4(of_row);
        QONNX_UNROLLED for (size_t i = 0; i < kPixels; ++i) {
          const int32x4x4_t codes = vld1q_s32_x4(spread + i * stride * kPosition);
          QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
            sums[i][v] = NeonDot::AddSigned(sums[i][v], As<I>(codes.val[v]), As<I>(w.val[v]));
          }
        }
        of_row += row_weights_;
      } while ((spread = After(spread, block_.ring + ring_size_ + offset)) != first);
      weights += kPosition;
    } while ((tap += kTaps) < kernel);
    Results results = block_.results;
    results.codes = y, results.sums = nullptr, results.factors = nullptr;
    StoreTile(sums, results, 0);
  }

  const DepthwiseBlock& block_;
  const size_t positions_, slot_size_, ring_size_, row_weights_;
  int32_t bias_[kPosition];
};

void UseArmDots(ConvConfig& config) {
  if (SelectInstructionSet().arm_dots == ArmDots::kNone) return;
  config.depthwise[kQuads] = NeonDepthwise::Run;
  config.depthwise_vectors[kQuads] = NeonDepthwise::kVectors;
}

}  // namespace
}  // namespace qonnx::cpu
