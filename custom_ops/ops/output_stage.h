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

inline void ReadFloatSteps(const Attributes& attributes, ConvLayer& layer) {
  FloatSteps& steps = layer.steps;
  const auto kinds = attributes.Ints("steps", 0, FloatSteps::kSixfoldSwish);
  steps.count = kinds.size(), steps.gives_words = attributes.Flag("gives_words");
  Require(0 < steps.count && steps.count <= FloatSteps::kMost, "there must be 1 to 8 steps");
  for (size_t i = 0; i < steps.count; ++i) steps.kinds[i] = static_cast<FloatSteps::Kind>(kinds[i]);
  layer.stage.scale = PerChannel<float>(attributes, 2, (2 + steps.count) * layer.outputs);
  layer.stage.float_bias = layer.stage.scale + layer.outputs;
  steps.numbers = layer.stage.float_bias + layer.outputs;
  steps.zero =
      static_cast<int32_t>(attributes.Int("y_zero", 0, steps.gives_words ? UINT16_MAX : 255));
  steps.table = Entries(attributes.Constant<uint8_t>(4));
  layer.gives_float_pixels = true;
}

// Leaves the biases of a float result to the caller.
inline void ReadOutputStage(const Attributes& attributes, bool gives_codes, ConvLayer& layer) {
  for (int tile = 0; tile < kGpuTileCount; ++tile) {
    if (attributes.Flag(kGpuTiles[tile])) layer.gpu_tile = tile;
  }
  OutputStage& stage = layer.stage;
  layer.takes_words = attributes.Flag("takes_words");
  const bool has_steps = gives_codes && attributes.Flag("has_steps");
  if (layer.takes_words) {
    Require(!layer.is_depthwise && !layer.channels_first && (has_steps || !gives_codes),
            "words need a dense layer with a float result or steps, and the channels last");
    layer.word_zero = static_cast<uint16_t>(attributes.Int("x_zero", 0, UINT16_MAX));
  } else {
    stage.x_zero = static_cast<uint8_t>(attributes.Int("x_zero", 0, 255));
  }
  if (has_steps) return ReadFloatSteps(attributes, layer);
  stage.scale = PerChannel<float>(attributes, 2, layer.outputs);
  if (!gives_codes) return;
  const auto is_finite = [](float scale) { return std::isfinite(scale); };
  Require(std::all_of(stage.scale, stage.scale + layer.outputs, is_finite),
          "the scales must be finite");
  stage.bias = PerChannel<int32_t>(attributes, 3, layer.outputs);
  stage.y_zero = static_cast<int32_t>(attributes.Int("y_zero", 0, 255));
  const auto table = attributes.Constant<uint8_t>(4);
  if (table.size == layer.outputs * sizeof(ChannelTable)) {
    layer.channel_tables = reinterpret_cast<const ChannelTable*>(table.data);
  }
  layer.table = layer.channel_tables ? IdentityTable() : Entries(table);
}

}  // namespace qonnx
