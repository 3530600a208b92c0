// A formula of pointwise steps on floats, and sums along an axis, for one instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "jobs/pointwise.h"

namespace qonnx::cpu {

// Each step is a loop over a chunk of this many values, which stay in the first cache.
constexpr size_t kFormulaChunk = 512;
// Every vector's width divides it.
constexpr size_t kWholeVectors = 16;

struct FormulaStep {
  enum Kind {
    // (codes[a] - p) * q
    kDequantize,
    // Of `a` and `b`, either of which may be the number p. NaN in `a` passes through.
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMax,
    kMin,
    // The nearest whole number from p to q, and p for NaN.
    kRound,
    // p * a where `a` is negative
    kLeakyRelu,
    // As the kernels of these names
    kHardSigmoid,
    kHardSwish,
    // p * a + q, from 0 to 1
    kRamp,
    // Of p * a
    kSigmoid,
    kGelu,
    kTanhGelu,
    kKinds
  };
  static constexpr int kNumber = -1;

  Kind kind;
  // Places among the chunk's floats.
  int target, a, b;
  float p, q;
};

// Each pointer has whole vectors. The first floats are the steps' targets, and the rest inputs.
struct FormulaChunk {
  float* const* floats;
  const uint8_t* const* codes;
  size_t size;
};

struct FormulaConfig {
  void (*run)(const FormulaStep* steps, size_t count, const FormulaChunk&);
  void (*quantize)(const float* x, size_t count, float step, int32_t zero, uint8_t* y);
  Extremes (*extremes)(const float* x, size_t count);
  // For each column, adds the sum of x - pivot, and that of its square. Any of the three may be
  // null.
  void (*add_columns)(const float* x, size_t rows, size_t width, const float* pivots, float* sums,
                      float* squares);
};

}  // namespace qonnx::cpu
