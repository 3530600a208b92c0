// A convolution, as its op hands it to a device.
#pragma once

#include <optional>

#include "arithmetic.h"
#include "jobs/matrix.h"

namespace qonnx {

// The flags by which a node can ask for each tile of the GPU's GEMM.
inline constexpr const char* kGpuTiles[] = {"medium_tile", "large_tile", "small_tile"};
inline constexpr int kGpuTileCount = 3;

// The kernel along one axis, and the padding before and after the image.
struct Window {
  size_t kernel, stride, dilation, before, after;

  size_t Span() const { return (kernel - 1) * dilation + 1; }
  // How much of the padded input so many outputs read.
  size_t Reach(size_t outputs) const { return (outputs - 1) * stride + Span(); }
};

// The table of one channel. The rest is a hint that its codes are about
// rint(f((code - x_zero) * slope) * gain) + y_zero, for a common f. Two of the fields are floats.
struct ChannelTable {
  uint8_t codes[256], slope[4], gain[4], x_zero, y_zero;
};

// From a layer's float result to codes: some steps, each with a number for each channel, and then
// table[rint(x) + zero]. Codes of 16 bits have no table, and count as two channels of bytes.
struct FloatSteps {
  // The last is a hard swish without its division by 6.
  enum Kind { kMul, kDiv, kAdd, kMax, kMin, kHardSigmoid, kHardSwish, kSixfoldSwish };
  static constexpr size_t kMost = 8;

  // Takes all of `values` through one step, which repays choosing it.
  template <typename F, size_t kCount>
  static QONNX_INLINE void Apply(Kind kind, F (&values)[kCount], F number) {
    switch (kind) {
      case kMul:
        QONNX_UNROLLED for (F& x : values) x = x * number;
        return;
      case kDiv:
        QONNX_UNROLLED for (F& x : values) x = x / number;
        return;
      case kAdd:
        QONNX_UNROLLED for (F& x : values) x = x + number;
        return;
      case kMax:
        QONNX_UNROLLED for (F& x : values) x = Max(number, x);
        return;
      case kMin:
        QONNX_UNROLLED for (F& x : values) x = Min(number, x);
        return;
      case kHardSigmoid:
        QONNX_UNROLLED for (F& x : values) x = HardSigmoid(x);
        return;
      case kHardSwish:
        QONNX_UNROLLED for (F& x : values) x = HardSwish(x);
        return;
      default:
        QONNX_UNROLLED for (F& x : values) x = x * ShiftedRelu6(x);
    }
  }

  // 0 if the layer has none.
  size_t count;
  Kind kinds[kMost];
  const float* numbers;
  int32_t zero;
  const uint8_t* table;
  bool gives_words;
};

// Its arrays outlive the convolution.
struct ConvLayer {
  size_t inputs, outputs;
  bool is_depthwise, channels_first;
  Window vertical, horizontal;
  // They have the input channels of one group.
  WeightMatrix weights;
  OutputStage stage;
  // Applied to the resulting codes. Null for a float result.
  const uint8_t* table;
  // Unless null, one for each output channel, and `table` is the identity.
  const ChannelTable* channel_tables;
  // Unless a node names one of kGpuTiles, a GPU takes the fastest.
  std::optional<int> gpu_tile;
  // Whether a float result has the channels last.
  bool gives_float_pixels;
  FloatSteps steps;
  // Whether a dense layer's codes have 16 bits, as two channels of bytes, with this zero point.
  bool takes_words;
  uint16_t word_zero;

  size_t InputBytes() const { return inputs << takes_words; }
  size_t OutputBytes() const { return outputs << steps.gives_words; }
  // Of the codes as they are multiplied. Words are made int16 first, by taking 32768 from them.
  int InputZero() const { return takes_words ? word_zero - 32768 : stage.x_zero; }
};

// table[result + codes], after the layer's own table. `codes` is null where there is none.
struct Residual {
  const uint8_t* codes;
  const uint8_t* table;
  Sum sum;
  // Whether `codes` is the first term of `sum`.
  bool is_first;
};

// One axis of the images: its size, the padding before it, and the output's size.
struct Extent {
  size_t input, before, output;
};

// The zero point and the scales of a dynamic layer for one run, in its device's memory.
struct RunTimeGrid {
  const uint8_t* zero;
  const float* scale;
  bool has_channel_scales;

  QONNX_INLINE float Scale(size_t channel) const { return scale[has_channel_scales ? channel : 0]; }
};

// That grid as the CPU's kernels read it.
struct RunTimeInput {
  // The arrays have this many values after the last channel's.
  static constexpr size_t kPadding = 64;

  uint8_t zero;
  // What takes the zero point out of each channel's sum.
  const int32_t* bias;
  const float* scale;
};

// Each pixel of `y` has the channels of all frames under one window.
struct FramesJob {
  const uint8_t* x;
  uint8_t* y;
  // Of `y`.
  size_t size;
  // Of one frame of `x`.
  size_t pixels, channels;
  Window window;
  Extent frames;
  uint8_t zero;
  // Unless null, it takes the place of `zero`.
  const uint8_t* run_time_zero;

  QONNX_INLINE uint8_t Padding() const { return run_time_zero ? *run_time_zero : zero; }

  // Where `x` has the frame that one of y's images reads at a tap, or null for padding.
  QONNX_INLINE const uint8_t* Frame(size_t image, size_t tap) const {
    // It wraps round before the first frame.
    const size_t frame =
        image % frames.output * window.stride + tap * window.dilation - frames.before;
    if (frame >= frames.input) return nullptr;
    return x + (image / frames.output * frames.input + frame) * pixels * channels;
  }
};

struct Images {
  const uint8_t* data;
  size_t count;
  Extent rows, columns;
  const RunTimeInput* run_time = nullptr;
};

}  // namespace qonnx
