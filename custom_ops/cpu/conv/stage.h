// A step of a chain, which computes some rows of an image from the rows under their windows.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "cpu/buffer.h"
#include "cpu/conv/config.h"
#include "cpu/pointwise/channel_lookup.h"
#include "jobs/convolution.h"
#include "jobs/pointwise.h"

namespace qonnx::cpu {

constexpr Window kOnePixel{1, 1, 1, 0, 0};

struct Geometry {
  Extent rows, columns;

  size_t InputPixels() const { return rows.input * columns.input; }
  size_t OutputPixels() const { return rows.output * columns.output; }
};

struct Range {
  size_t first, end;

  size_t size() const { return end - first; }
};

// The input rows that some output rows read, without the padding.
inline Range RowsUnder(const Window& window, const Extent& extent, Range outputs) {
  const auto inside = [&](size_t padded) {
    return std::min(std::max(padded, extent.before) - extent.before, extent.input);
  };
  const size_t first = outputs.first * window.stride;
  return {inside(first), inside(first + window.Reach(outputs.size()))};
}

struct Band {
  Geometry geometry;
  // `x` is the first of `x_rows`, and `y` the first of `rows`; for planes, in the first plane.
  const uint8_t* x;
  void* y;
  Range x_rows, rows;
  // A part is a group of output channels.
  Range parts;
  // This thread has just run other parts of the same rows, and its scratch memory is as it left it.
  bool is_prepared;
  // This image's own, for the stage that takes one.
  const uint8_t* gate;
  const RunTimeInput* run_time;

  int InputZero(const ConvLayer& layer) const {
    return run_time ? run_time->zero : layer.InputZero();
  }
};

// How a stage would like its work to be cut.
struct Cuts {
  // Rows of a band, and what they are to be a multiple of.
  size_t rows, multiple;
  size_t parts;
  // The time for all parts of one pixel, in simple instructions.
  size_t cost;
};

// Many threads may run one at once.
class Stage {
 public:
  virtual ~Stage() = default;
  virtual Cuts CutsFor(const Geometry&) const = 0;
  virtual void Run(const Band&) const = 0;
  size_t OutputSize() const { return gives_floats ? sizeof(float) : 1; }

  Window vertical = kOnePixel, horizontal = kOnePixel;
  size_t inputs = 0, outputs = 0, parts = 1;
  // The bytes of an input value: of a code, a word or a float.
  size_t input_size = 1;
  // Otherwise, both sides have the channels last, and the result is codes.
  bool takes_planes = false, gives_planes = false, gives_floats = false;
  bool takes_gate = false;
  // The caller applies it to the result, unless it is null.
  const uint8_t* table = nullptr;
  // Or this one.
  std::optional<ChannelLookup> channel_tables;

 protected:
  Stage() = default;
  explicit Stage(const ConvLayer& layer)
      : vertical(layer.vertical),
        horizontal(layer.horizontal),
        inputs(layer.inputs),
        outputs(layer.outputs),
        input_size(layer.takes_words ? 2 : 1),
        gives_planes(!layer.table && !layer.gives_float_pixels),
        gives_floats(!layer.table) {
    if (layer.channel_tables) channel_tables.emplace(layer.channel_tables, layer.outputs);
  }
};

// From the sums of some channels, for all pixels of the band, to the layer's float result.
inline void StoreFloats(const ConvConfig& config, const ConvLayer& layer, const Band& band,
                        size_t first_channel, const Results& sums) {
  const size_t pixels = band.rows.size() * band.geometry.columns.output;
  const size_t plane = band.geometry.OutputPixels();
  const float* bias = layer.stage.float_bias + first_channel;
  float* const y = static_cast<float*>(band.y);
  if (layer.gives_float_pixels) {
    return config.to_pixels(sums, bias, pixels, y + first_channel, layer.outputs);
  }
  config.to_planes(sums, bias, pixels, y + first_channel * plane, plane);
}

// Those of a layer take the channels last, whatever it says.
std::unique_ptr<Stage> MakeDense(const ConvLayer&);
std::unique_ptr<Stage> MakeDepthwise(const ConvLayer&);
// From planes of codes, or of floats by `quantizer`, whose own tensors are not used.
std::unique_ptr<Stage> MakeInterleaver(size_t channels, const QuantizeJob* quantizer,
                                       const uint8_t* table);
// From floats with the channels last to codes.
std::unique_ptr<Stage> MakeFloatSteps(size_t channels, const FloatSteps&);
// Multiplies each channel with its code in the band's gate.
std::unique_ptr<Stage> MakeGate(size_t channels, const Product&, const uint8_t* table);

}  // namespace qonnx::cpu
