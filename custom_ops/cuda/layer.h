// A convolution on the GPU: packs its constants for gemm.h or depthwise.h, and launches that
// kernel.
#pragma once

#include "cuda/constants.h"
#include "cuda/depthwise.h"
#include "cuda/panels.h"
#include "cuda/tuning.h"

namespace qonnx::cuda {

template <typename Grid>
class Convolution {
 public:
  explicit Convolution(const ConvLayer& layer) : layer_(layer), panels_(layer) {}

  // A dynamic layer has a grid at each run.
  void Run(const Context& context, const Images& images, float* y, const RunTimeGrid& grid) const {
    Run(context, images, y, {}, grid);
  }

  void Run(const Context& context, const Images& images, void* y, const Residual& residual = {},
           const RunTimeGrid& grid = {}) const {
    Require(!residual.codes || !layer_.steps.count, "a layer with steps cannot add a residual");
    void* stream = context.Stream();
    const Packed& packed = packed_.Get(layer_, panels_, grid.zero != nullptr, stream);
    const Geometry geometry(layer_.vertical, layer_.horizontal, images);
    const FloatSteps& steps = layer_.steps;
    Epilogue epilogue{};
    epilogue.bias = packed.bias.get(), epilogue.scale = packed.scale.get();
    epilogue.float_bias = packed.float_bias.get(), epilogue.grid = grid;
    epilogue.y_zero = steps.count ? steps.zero : layer_.stage.y_zero;
    epilogue.table = packed.table.get(), epilogue.channel_tables = packed.channel_tables.get();
    epilogue.residual = residual, epilogue.y = y;
    epilogue.channels = static_cast<uint32_t>(layer_.outputs);
    epilogue.plane =
        Divisor(layer_.gives_float_pixels ? 1 : images.rows.output * images.columns.output);
    for (size_t i = 0; i < steps.count; ++i) epilogue.step_kinds |= steps.kinds[i] << 4 * i;
    epilogue.step_count = static_cast<uint32_t>(steps.count);
    epilogue.step_numbers = packed.step_numbers.get(), epilogue.gives_words = steps.gives_words;
    if (!packed.taps) return RunGemm(packed, images, geometry, epilogue, stream);
    const Divisor groups(DivideUp(layer_.outputs, kGroup));
    const size_t threads = CheckedIndex(size_t{geometry.pixels} * groups.value());
    const DepthwiseJob job{images.data,         geometry,          groups,
                           layer_.stage.x_zero, packed.taps.get(), epilogue};
    Grid::Launch(job, DivideUp(threads, kBlockThreads), stream);
  }

 private:
  static constexpr size_t kChannels = GemmJob::kChannels, kDepth = GemmJob::kDepth;

  struct Packed {
    OnGpu<int32_t> bias;
    OnGpu<float> scale, float_bias, step_numbers;
    OnGpu<uint8_t> table, channel_tables;
    // For the GEMM, or else the taps of a depthwise layer.
    OnGpu<int8_t> tiles;
    OnGpu<uint16_t> padding;
    OnGpu<uint32_t> first_inputs;
    OnGpu<int16_t> taps;
    size_t passes = 1;

    Packed(const ConvLayer& layer, const Panels& panels, bool is_dynamic, void* stream) {
      const auto upload = [&](const auto& values) { return Upload<Grid>(values, stream); };
      const size_t padded = DivideUp(layer.outputs, kChannels) * kChannels;
      const auto per_channel = [&](const float* values, size_t rows = 1) {
        std::vector<float> copy(values, values + rows * layer.outputs);
        copy.resize(rows * padded);
        return upload(copy);
      };
      const uint32_t zero = is_dynamic          ? 1
                            : layer.takes_words ? layer.word_zero
                                                : layer.stage.x_zero;
      std::vector<int32_t> biases(padded);
      for (size_t channel = 0; channel < layer.outputs; ++channel) {
        uint32_t sum = 0;
        for (size_t k = 0; k < layer.weights.Depth(); ++k) {
          const int weight = layer.weights.At(channel, k);
          sum += weight;
          passes =
              std::max<size_t>(passes, weight < 0 ? (127 - weight) / 128 : (weight + 126) / 127);
        }
        const uint32_t own = layer.stage.bias ? layer.stage.bias[channel] : 0;
        biases[channel] = static_cast<int32_t>(own - sum * zero);
      }
      bias = upload(biases), scale = per_channel(layer.stage.scale);
      if (layer.stage.float_bias) float_bias = per_channel(layer.stage.float_bias);
      const FloatSteps& steps = layer.steps;
      if (steps.count) step_numbers = per_channel(steps.numbers, steps.count);
      const uint8_t* codes = steps.count ? steps.table : layer.table;
      if (codes && !steps.gives_words && !IsIdentity(codes)) {
        table = upload(std::vector<uint8_t>(codes, codes + 256));
      }
      if (layer.channel_tables) channel_tables = upload(PackTables(layer));
      if (layer.is_depthwise && !layer.channels_first) {
        taps = upload(PackTaps(layer.weights));
        return;
      }
      tiles = upload(panels.Pack(passes));
      std::vector<uint16_t> zeros;
      for (uint32_t code = is_dynamic ? 0 : zero; code <= (is_dynamic ? 255 : zero); ++code) {
        zeros.insert(zeros.end(), kChunkBytes / 2, code * (layer.takes_words ? 1 : 257));
      }
      padding = upload(zeros);
      if (panels.has_groups()) first_inputs = upload(panels.first_inputs());
    }
  };

  static bool IsIdentity(const uint8_t* table) {
    int code = 0;
    while (code < 256 && table[code] == code) ++code;
    return code == 256;
  }

  static std::vector<int16_t> PackTaps(const WeightMatrix& weights) {
    const size_t padded = DivideUp(weights.outputs, kGroup) * kGroup;
    std::vector<int16_t> packed(weights.taps * padded);
    for (size_t channel = 0; channel < weights.outputs; ++channel) {
      for (size_t tap = 0; tap < weights.taps; ++tap) {
        packed[tap * padded + channel] = static_cast<int16_t>(weights.At(channel, tap));
      }
    }
    return packed;
  }

  static std::vector<uint8_t> PackTables(const ConvLayer& layer) {
    std::vector<uint8_t> packed(DivideUp(layer.outputs, kGroup) * kGroup * 256);
    for (size_t channel = 0; channel < layer.outputs; ++channel) {
      std::copy_n(layer.channel_tables[channel].codes, 256, &packed[channel * 256]);
    }
    return packed;
  }

  void RunGemm(const Packed& packed, const Images& images, const Geometry& geometry,
               const Epilogue& epilogue, void* stream) const {
    const size_t plane = images.rows.input * images.columns.input, inputs = layer_.InputBytes();
    const size_t alignment = panels_.offset_bits() | reinterpret_cast<uintptr_t>(images.data);
    GemmJob job{};
    job.x = images.data;
    job.geometry = geometry;
    job.image_stride = plane * inputs;
    job.pixel_stride = layer_.channels_first ? 1 : inputs;
    job.channel_stride = layer_.channels_first ? plane : 1;
    job.inputs = Divisor(panels_.inputs());
    job.first_inputs = packed.first_inputs.get();
    job.takes_words = layer_.takes_words;
    job.kernel_width = Divisor(layer_.horizontal.kernel);
    job.piece = layer_.channels_first || alignment % 8 ? 1 : alignment % 16 ? 8 : 16;
    job.depth = static_cast<uint32_t>(panels_.depth());
    job.steps_per_pass = Divisor(DivideUp(job.depth, kDepth));
    job.steps = static_cast<int>(packed.passes * job.steps_per_pass.value());
    job.weights = packed.tiles.get();
    job.padding = reinterpret_cast<const uint8_t*>(packed.padding.get());
    job.epilogue = epilogue;
    // Timing a tile only writes the result more than once.
    const auto time = [&](int tile) {
      std::optional<float> milliseconds;
      WithJob(job, tile, [&](const auto& tiled, size_t blocks) {
        milliseconds = Grid::Time(tiled, blocks, stream);
      });
      return milliseconds;
    };
    const auto launch = [&](const auto& tiled, size_t blocks) {
      Grid::Launch(tiled, blocks, stream);
    };
    const int tile = layer_.gpu_tile ? *layer_.gpu_tile : choice_.For(geometry.pixels, time);
    if (!WithJob(job, tile, launch)) WithJob(job, 0, launch);
  }

  // Calls body(job, blocks), unless that tile would reach beyond the panels of the weights, or span
  // two that read other inputs.
  template <typename Body>
  bool WithJob(const GemmJob& job, int tile, Body body) const {
    bool fits = false;
    WithTile(tile, [&](auto shape) {
      using Shape = decltype(shape);
      const size_t across = DivideUp(panels_.columns(), Shape::kChannels);
      fits = across * Shape::kChannels <= DivideUp(panels_.columns(), kChannels) * kChannels &&
             (Shape::kChannels <= kChannels || !panels_.has_groups());
      TiledGemmJob<Shape> tiled{job};
      tiled.channel_tiles = Divisor(across);
      if (fits) body(tiled, CheckedIndex(DivideUp(job.geometry.pixels, Shape::kPixels) * across));
    });
    return fits;
  }

  const ConvLayer layer_;
  const Panels panels_;
  TileChoice choice_;
  PackedOnce<Packed> packed_;
};

}  // namespace qonnx::cuda
