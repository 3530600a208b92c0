// Everything that an op can ask of the CPU.
#pragma once

#include <cstring>

#include "cpu/conv/dynamic.h"
#include "cpu/formula/dynamic_codes.h"
#include "cpu/pointwise/pointwise.h"
#include "cpu/pooling/pooling.h"

namespace qonnx::cpu {

class Device : public Pointwise, public Pooling, public DynamicRounding {
 public:
  static constexpr const char* kProvider = "CPUExecutionProvider";
  static constexpr bool kIsHost = true;

  using Convolution = cpu::Convolution;
  using DynamicConvolution = cpu::DynamicConvolution;
  static std::unique_ptr<Convolution> MakeConvolution(const ConvLayer& layer) {
    return std::make_unique<Convolution>(layer);
  }

  using DynamicRounding::Run;
  using Pointwise::Run;
  using Pooling::Run;

  void Run(const Context&, const CopyJob& job) const { std::memcpy(job.y, job.x, job.size); }

  void Run(const Context& context, const FramesJob& job) const {
    const size_t channels = job.channels, depth = job.window.kernel * channels;
    context.ForEach(job.size / (job.pixels * depth), [&](size_t image) {
      for (size_t tap = 0; tap < job.window.kernel; ++tap) {
        const uint8_t* const frame = job.Frame(image, tap);
        uint8_t* to = job.y + image * job.pixels * depth + tap * channels;
        for (size_t pixel = 0; pixel < job.pixels; ++pixel, to += depth) {
          frame ? std::memcpy(to, frame + pixel * channels, channels)
                : std::memset(to, job.Padding(), channels);
        }
      }
    });
  }
};

}  // namespace qonnx::cpu
