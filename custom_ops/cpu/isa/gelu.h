// GELU on a vector, by erf or by tanh.
#pragma once

#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

// Minimax fits of log2(1 - gelu(t) / t) from 0 to 6, which leave GELU an error under 3e-7.
constexpr float kGeluTails[2][9] = {
    {-2.27599561e-06f, 3.29697685e-05f, -0.00015728878f, -0.000202449349f, 0.00714273313f,
     -0.0525463918f, -0.459193078f, -1.15110694f, -0.999999959f},
    {-2.4759246e-05f, 0.000413277707f, -0.0022763332f, 0.00329766986f, 0.00451606395f,
     -0.0499028331f, -0.459596916f, -1.15107153f, -1.00000045f}};

QONNX_INLINE F Gelu(F x, const float (&tail)[9]) {
  const F t = Min(Abs(x), F(6.0f));
  return Max(F(0.0f), x) - t * Exp2(Polynomial(tail, t));
}

}  // namespace
}  // namespace qonnx::cpu
