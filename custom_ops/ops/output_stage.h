// Reads what the layer ops share: inputs 2 and 3 are a scale and a bias for each output channel,
// and input 4 is a table where the result is codes.
#pragma once

#include <array>
#include <cmath>
#include <numeric>

#include "jobs/convolution.h"
#include "ops/table.h"

namespace qonnx {

template <typename T>
const T* PerChannel(const Attributes& attributes, size_t index, size_t channels) {
  const auto tensor = attributes.Constant<T>(index);
  Require(tensor.size == channels, "scale and bias must have one value for each channel");
  return tensor.data;
}

inline const uint8_t* IdentityTable() {
  static const auto table = [] {
    std::array<uint8_t, 256> codes;
    std::iota(codes.begin(), codes.end(), 0);
    return codes;
  }();
  return table.data();
}

// Leaves the biases of a float result to the caller.
inline void ReadOutputStage(const Attributes& attributes, bool gives_codes, ConvLayer& layer,
                            bool takes_channel_tables = false) {
  OutputStage& stage = layer.stage;
  stage.x_zero = static_cast<uint8_t>(attributes.Int("x_zero", 0, 255));
  stage.scale = PerChannel<float>(attributes, 2, layer.outputs);
  if (!gives_codes) return;
  const auto is_finite = [](float scale) { return std::isfinite(scale); };
  Require(std::all_of(stage.scale, stage.scale + layer.outputs, is_finite),
          "the scales must be finite");
  stage.bias = PerChannel<int32_t>(attributes, 3, layer.outputs);
  stage.y_zero = static_cast<int32_t>(attributes.Int("y_zero", 0, 255));
  const auto table = attributes.Constant<uint8_t>(4);
  if (takes_channel_tables && table.size == layer.outputs * sizeof(ChannelTable)) {
    layer.channel_tables = reinterpret_cast<const ChannelTable*>(table.data);
  }
  layer.table = layer.channel_tables ? IdentityTable() : Entries(table);
}

}  // namespace qonnx
