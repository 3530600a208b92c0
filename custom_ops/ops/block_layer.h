// What the attributes and the constants of a BlockLinear say, on any device.
#pragma once

#include <algorithm>

#include "jobs/matrix.h"
#include "ops/row_quantizer.h"

namespace qonnx {

struct BlockLayer {
  size_t depth, block, blocks, bits, channels;
  // [CodeRows(), channels]
  const uint8_t* codes;
  // [blocks, channels]. `zero` is null for the middle code.
  const float* scale;
  const uint8_t* zero = nullptr;
  const float* bias;

  explicit BlockLayer(const Attributes& attributes)
      : depth(static_cast<size_t>(attributes.Int("depth", 1, INT32_MAX))),
        block(static_cast<size_t>(attributes.Int("block", 16, 256))),
        blocks((depth + block - 1) / block),
        bits(static_cast<size_t>(attributes.Int("bits", 4, 8))),
        channels(attributes.Constant<float>(2).size) {
    Require((block & (block - 1)) == 0 && bits % 4 == 0 && channels,
            "block must be a power of two, bits 4 or 8, and the bias not empty");
    codes = ConstantOfSize<uint8_t>(attributes, 1, CodeRows() * channels);
    bias = attributes.Constant<float>(2).data;
    scale = ConstantOfSize<float>(attributes, 4, blocks * channels);
    if (attributes.Flag("has_zeros"))
      zero = ConstantOfSize<uint8_t>(attributes, 5, blocks * channels);
  }

  size_t CodeRows() const { return blocks * block * bits / 8; }
  size_t Run() const { return std::min(block, kLongestRun); }
};

}  // namespace qonnx
