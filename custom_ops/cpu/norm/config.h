// LayerNorm and RMSNorm, for one instruction set.
#pragma once

#include <cstddef>

#include "jobs/quantizer.h"

namespace qonnx::cpu {

struct Normalization {
  const float *gain, *bias;
  size_t width;
  float epsilon;
  // Whether the mean is taken off first, as in LayerNorm.
  bool is_centred;
  RowQuantizer quantizer;
};

struct NormConfig {
  // Either result may be null.
  using Loop = void(const Normalization&, const float* x, size_t rows, float* y, uint8_t* codes);
  // The second is for LayerNorm, with the bits of onnxruntime's SkipLayerNormalization.
  Loop *normalize, *in_order;
};

}  // namespace qonnx::cpu
