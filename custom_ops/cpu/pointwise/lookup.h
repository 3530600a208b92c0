// Applies a table of 256 codes. Many are the identity or only clamp, which is cheaper.
#pragma once

#include <algorithm>

#include "cpu/isa/instruction_set.h"
#include "cpu/pointwise/config.h"

namespace qonnx::cpu {

// An op selects these once, when it is created.
struct PointwiseKernels : PointwiseConfig {
  TableLoop* table = SelectInstructionSet().table;

  PointwiseKernels() : PointwiseConfig(SelectConfig<PointwiseConfig>()) {}
};

inline bool OnlyClamps(const uint8_t* table) {
  const uint8_t least = table[0], most = table[255];
  uint8_t code = 0, differences = 0;
  for (int i = 0; i < 256; ++i, ++code) {
    differences |= table[i] ^ std::min(std::max(code, least), most);
  }
  return differences == 0;
}

class Lookup {
 public:
  Lookup(const PointwiseKernels& kernels, const uint8_t* table)
      : kernels_(kernels), table_(table), only_clamps_(OnlyClamps(table)) {}

  // `y` may be `x`.
  void operator()(const uint8_t* x, uint8_t* y, size_t count) const {
    if (!only_clamps_) return kernels_.table(x, y, count, table_);
    const bool is_identity = table_[0] == 0 && table_[255] == 255;
    if (!is_identity || x != y) kernels_.clamp(x, y, count, table_[0], table_[255]);
  }

 private:
  const PointwiseKernels& kernels_;
  const uint8_t* table_;
  bool only_clamps_;
};

}  // namespace qonnx::cpu
