// A convolution on the GPU: packs its constants for gemm.h or depthwise.h, and launches that
// kernel.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cuda/depthwise.h"
#include "cuda/gemm.h"
#include "cuda/tuning.h"

namespace qonnx::cuda {

template <typename Grid>
class Convolution {
 public:
  explicit Convolution(const ConvLayer& layer) : layer_(layer) {
    CheckedIndex(layer.weights.Depth()), CheckedIndex(layer.outputs);
  }

  void Run(const Context& context, const Images& images, void* y,
           const Residual& residual = {}) const {
    void* stream = context.Stream();
    // Not earlier: only while a node runs is it certain that the session's GPU is the current one.
    std::call_once(is_packed_, [&] { packed_ = std::make_unique<const Packed>(layer_, stream); });
    const Geometry geometry(layer_.vertical, layer_.horizontal, images);
    const Epilogue epilogue{packed_->bias.get(),
                            packed_->scale.get(),
                            packed_->float_bias.get(),
                            layer_.stage.y_zero,
                            packed_->table.get(),
                            residual,
                            y,
                            static_cast<uint32_t>(layer_.outputs)};
    if (!layer_.is_depthwise) return RunDense(images, geometry, epilogue, stream);
    const Divisor groups(DivideUp(layer_.outputs, kGroup));
    const size_t threads = CheckedIndex(size_t{geometry.pixels} * groups.value());
    const DepthwiseJob job{images.data,         geometry, groups, layer_.stage.x_zero,
                           packed_->taps.get(), epilogue};
    Grid::Launch(job, DivideUp(threads, kBlockThreads), stream);
  }

 private:
  static constexpr size_t kChannels = GemmJob::kChannels, kDepth = GemmJob::kDepth;

  struct Packed {
    template <typename T>
    using OnGpu = std::shared_ptr<const T>;

    OnGpu<int32_t> bias;
    OnGpu<float> scale, float_bias;
    OnGpu<uint8_t> table, padding;
    OnGpu<int8_t> tiles;
    OnGpu<int16_t> taps;
    size_t passes = 1;

    Packed(const ConvLayer& layer, void* stream) {
      const size_t padded = DivideUp(layer.outputs, kChannels) * kChannels;
      const auto per_channel = [&](const float* values) {
        std::vector<float> copy(values, values + layer.outputs);
        copy.resize(padded);
        return Upload(copy, stream);
      };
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
        biases[channel] = static_cast<int32_t>(own - sum * layer.stage.x_zero);
      }
      bias = Upload(biases, stream);
      scale = per_channel(layer.stage.scale);
      if (layer.stage.float_bias) float_bias = per_channel(layer.stage.float_bias);
      if (layer.table && !IsIdentity(layer.table)) {
        table = Upload(std::vector<uint8_t>(layer.table, layer.table + 256), stream);
      }
      if (layer.is_depthwise) {
        taps = Upload(PackTaps(layer.weights), stream);
      } else {
        tiles = Upload(PackTiles(layer.weights, passes), stream);
        padding = Upload(std::vector<uint8_t>(kChunkBytes, layer.stage.x_zero), stream);
      }
    }
  };

  template <typename T>
  static std::shared_ptr<const T> Upload(const std::vector<T>& values, void* stream) {
    return std::static_pointer_cast<const T>(
        Grid::Upload(values.data(), values.size() * sizeof(T), stream));
  }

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

  static std::vector<int8_t> PackTiles(const WeightMatrix& weights, size_t passes) {
    const size_t pass_size = DivideUp(weights.Depth(), kDepth) * kChannels * kDepth;
    std::vector<int8_t> packed(DivideUp(weights.outputs, kChannels) * passes * pass_size);
    for (size_t channel = 0; channel < weights.outputs; ++channel) {
      int8_t* row =
          &packed[channel / kChannels * passes * pass_size + channel % kChannels * kDepth];
      for (size_t tap = 0, k = 0; tap < weights.taps; ++tap) {
        for (size_t input = 0; input < weights.inputs; ++input, ++k) {
          int rest = weights.At(channel, input * weights.taps + tap);
          int8_t* to = row + k / kDepth * kChannels * kDepth + k % kDepth;
          for (size_t pass = 0; pass < passes; ++pass) {
            rest -= to[pass * pass_size] = static_cast<int8_t>(std::clamp(rest, -128, 127));
          }
        }
      }
    }
    return packed;
  }

  void RunDense(const Images& images, const Geometry& geometry, const Epilogue& epilogue,
                void* stream) const {
    const size_t plane = images.rows.input * images.columns.input, inputs = layer_.inputs;
    const size_t alignment = inputs | reinterpret_cast<uintptr_t>(images.data);
    GemmJob job{};
    job.x = images.data;
    job.geometry = geometry;
    job.image_stride = plane * inputs;
    job.pixel_stride = layer_.channels_first ? 1 : inputs;
    job.channel_stride = layer_.channels_first ? plane : 1;
    job.inputs = Divisor(inputs);
    job.kernel_width = Divisor(layer_.horizontal.kernel);
    job.plane = Divisor(images.rows.output * images.columns.output);
    job.piece = layer_.channels_first || alignment % 8 ? 1 : alignment % 16 ? 8 : 16;
    job.depth = static_cast<uint32_t>(layer_.weights.Depth());
    job.steps_per_pass = Divisor(DivideUp(job.depth, kDepth));
    job.steps = static_cast<int>(packed_->passes * job.steps_per_pass.value());
    job.weights = packed_->tiles.get();
    job.padding = packed_->padding.get();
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

  // Calls body(job, blocks), unless that tile would reach beyond the panels of the weights.
  template <typename Body>
  bool WithJob(const GemmJob& job, int tile, Body body) const {
    bool fits = false;
    WithTile(tile, [&](auto shape) {
      using Shape = decltype(shape);
      const size_t across = DivideUp(layer_.outputs, Shape::kChannels);
      fits = across * Shape::kChannels <= DivideUp(layer_.outputs, kChannels) * kChannels;
      TiledGemmJob<Shape> tiled{job};
      tiled.channel_tiles = Divisor(across);
      if (fits) body(tiled, CheckedIndex(DivideUp(job.geometry.pixels, Shape::kPixels) * across));
    });
    return fits;
  }

  const ConvLayer layer_;
  TileChoice choice_;
  mutable std::once_flag is_packed_;
  mutable std::unique_ptr<const Packed> packed_;
};

}  // namespace qonnx::cuda
