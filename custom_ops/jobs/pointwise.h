// The checked work that a pointwise op hands to a device. None is empty.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arithmetic.h"

namespace qonnx {

template <typename T, bool kIsSwish>
struct ActivationJob {
  const T* x;
  T* y;
  size_t size;
};

struct PactParameters {
  // One value for each channel.
  const float* low;
  const float* step;
  const float* scale;
  const float* offset;
  // What is added before rounding down, the largest code, and the zero point.
  float half, top, zero;
};

// An Output of uint8_t takes the codes, and any other the levels.
template <typename Input, typename Output>
struct PactJob {
  const Input* x;
  Output* y;
  size_t size, channels;
  // How many consecutive elements share a channel.
  size_t plane;
  PactParameters parameters;
};

struct TableJob {
  const uint8_t* x;
  uint8_t* y;
  size_t size;
  const uint8_t* table;
};

struct CopyJob {
  const uint8_t* x;
  uint8_t* y;
  size_t size;
};

struct QuantizeJob {
  const float* x;
  uint8_t* y;
  size_t size;
  float scale;
  int32_t zero;
  const uint8_t* table;
};

// Of some values and 0, without NaN.
struct Extremes {
  float least, most;

  QONNX_INLINE void Include(const Extremes& other) {
    least = Min(other.least, least), most = Max(other.most, most);
  }
};

// The codes of `x` on the grid that spans it. This job alone may be empty: it still has a grid.
struct DynamicCodesJob {
  const float* x;
  uint8_t* y;
  size_t size;
  // The ends of the range are the first code and the last, so saturating clips `x` to these.
  Extremes limits;
  float* scale;
  uint8_t* zero;

  QONNX_INLINE void WriteGrid(const Extremes& of_x) const {
    const float least = Max(of_x.least, limits.least), most = Min(of_x.most, limits.most);
    *scale = least == most ? 1 : (most - least) / UINT8_MAX;
    *zero = RoundToCode(-least / *scale, 0);
  }
};

// Which of the four expressions an ArithmeticJob computes.
enum class Form { kMul, kAdd, kMulAdd, kAddMul };

// The output's axes, innermost first, merged wherever all operands allow it.
struct Broadcast {
  static constexpr int kMostAxes = 8;
  int axes;
  size_t extents[kMostAxes];
  // 0 where an operand is repeated.
  size_t strides[3][kMostAxes];
};

// table[a * b], table[a + b], table[a * b + c] or table[(a + b) * gate[c]].
struct ArithmeticJob {
  Form form;
  const uint8_t* operands[3];
  uint8_t* y;
  size_t size;
  Broadcast broadcast;
  Product product;
  Sum sum;
  // The sum takes its two terms in the other order.
  bool is_swapped;
  const uint8_t* gate;
  const uint8_t* table;

  QONNX_INLINE int OperandCount() const { return form == Form::kMul || form == Form::kAdd ? 2 : 3; }
};

}  // namespace qonnx
