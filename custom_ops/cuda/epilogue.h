// What follows a layer's sums: requantization or float steps, a table, and a residual sum with its
// own table.
#pragma once

#include "cuda/code_arithmetic.h"
#include "cuda/geometry.h"

namespace qonnx::cuda {

// A thread moves this many neighbouring channels at once. Mobile nets have multiples of it.
inline constexpr int kGroup = 8;
using Group = Chunk<uint8_t, kGroup>;

// The last group of a pixel can be short.
QONNX_INLINE Group LoadGroup(const uint8_t* from, int count) {
  if (count >= kGroup) return Group::Load(from);
  Group group;
  QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) group.values[i] = i < count ? from[i] : 0;
  return group;
}

QONNX_INLINE void StoreGroup(uint8_t* to, const Group& group, int count) {
  if (count >= kGroup) return group.Store(to);
  QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
    if (i < count) to[i] = group.values[i];
  }
}

struct Epilogue {
  // Padded to whole tiles of channels. The bias includes the input's zero point.
  const int32_t* bias;
  const float* scale;
  // Null unless the result is float.
  const float* float_bias;
  // Its pointers are null unless the layer is dynamic. `bias` is then that for a zero point of 1.
  RunTimeGrid grid;
  int32_t y_zero;
  // Null for the identity.
  const uint8_t* table;
  // Unless null, [channel][256], padded to whole groups.
  const uint8_t* channel_tables;
  Residual residual;
  void* y;
  uint32_t channels;
  // Of a float result: the pixels of one image if the channels come first, and else 1.
  Divisor plane;
  // The kinds of its FloatSteps, four bits each, since an index into the kernel's arguments would
  // copy them to local memory. They end in codes on the grid of `y_zero`.
  uint32_t step_kinds, step_count;
  const float* step_numbers;
  bool gives_words;

  // A barrier must follow.
  QONNX_INLINE void ShareTables(unsigned thread, unsigned threads, Shared& tables) const {
    for (unsigned code = thread; code < 256; code += threads) {
      if (table) tables.table[code] = table[code];
      if (residual.codes) tables.second_table[code] = residual.table[code];
    }
  }

  // Unsigned, since the sums wrap round as onnxruntime's do.
  QONNX_INLINE float Scaled(uint32_t sum, uint32_t channel) const {
    return static_cast<float>(static_cast<int32_t>(sum + bias[channel])) * scale[channel];
  }

  QONNX_INLINE float ScaledAtRunTime(uint32_t sum, uint32_t channel) const {
    const uint32_t offset = static_cast<uint32_t>(bias[channel]) * *grid.zero;
    return static_cast<float>(static_cast<int32_t>(sum + offset)) * grid.Scale(channel);
  }

  QONNX_INLINE uint8_t Requantize(uint32_t sum, uint32_t channel) const {
    return RoundToCode(Scaled(sum, channel), y_zero);
  }

  // For a layer with a `float_bias`.
  QONNX_INLINE void FinishFloat(uint32_t sum, uint32_t pixel, uint32_t channel) const {
    float value[] = {(grid.zero ? ScaledAtRunTime(sum, channel) : Scaled(sum, channel)) +
                     float_bias[channel]};
    const auto place = plane.Divide(pixel);
    const size_t at =
        (size_t{place.quotient} * channels + channel) * plane.value() + place.remainder;
    if (step_count == 0) {
      static_cast<float*>(y)[at] = *value;
      return;
    }
    QONNX_NOT_UNROLLED for (uint32_t i = 0; i < step_count; ++i) {
      const auto kind = static_cast<FloatSteps::Kind>(step_kinds >> 4 * i & 15);
      FloatSteps::Apply(kind, value, step_numbers[i * channels + channel]);
    }
    uint8_t* const bytes = static_cast<uint8_t*>(y) + (at << gives_words);
    const uint32_t code = RoundToCode(*value, y_zero, gives_words ? UINT16_MAX : UINT8_MAX);
    bytes[0] = static_cast<uint8_t>(table ? table[code] : code);
    if (gives_words) bytes[1] = static_cast<uint8_t>(code >> 8);
  }

  QONNX_INLINE void Finish(Group codes, uint32_t pixel, uint32_t channel,
                           const Shared& tables) const {
    const size_t at = size_t{pixel} * channels + channel;
    const int count = static_cast<int>(channels - channel);
    if (table) {
      QONNX_UNROLLED for (uint8_t& code : codes.values) code = tables.table[code];
    }
    if (channel_tables) {
      QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
        codes.values[i] = channel_tables[size_t{channel + i} * 256 + codes.values[i]];
      }
    }
    if (residual.codes) {
      const Group others = LoadGroup(residual.codes + at, count);
      const Group a = residual.is_first ? others : codes, b = residual.is_first ? codes : others;
      QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
        const float sum = Combine(residual.sum, CodeAsFloat(a.values[i]), CodeAsFloat(b.values[i]));
        codes.values[i] = tables.second_table[BitCast<uint32_t>(ShiftedCode(sum)) & 255];
      }
    }
    StoreGroup(static_cast<uint8_t*>(y) + at, codes, count);
  }
};

}  // namespace qonnx::cuda
