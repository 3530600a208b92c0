// The quantizer that a kernel applies to rows of floats, with a factor for each place of a row.
#pragma once

#include <cstdint>

namespace qonnx {

// clip(round(x * factors / step) + zero, low, high). NaN gives `low`.
struct RowQuantizer {
  const float* factors;
  float step;
  int32_t zero, low, high;
};

}  // namespace qonnx
