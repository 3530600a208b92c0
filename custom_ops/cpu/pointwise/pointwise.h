// Runs the pointwise jobs on onnxruntime's thread pool.
#pragma once

#include <type_traits>

#include "abi/context.h"
#include "cpu/pointwise/lookup.h"
#include "half.h"

namespace qonnx::cpu {

class Pointwise {
  // Enough work to outweigh handing it to another thread.
  static constexpr size_t kFloatBlock = 64 << 10, kByteBlock = 256 << 10;

 public:
  template <typename T, bool kIsSwish>
  void Run(const Context& context, const ActivationJob<T, kIsSwish>& job) const {
    FloatLoop* loop = kIsSwish ? kernels_.hard_swish : kernels_.hard_sigmoid;
    context.ForBlocks(job.size, kFloatBlock, [&](size_t begin, size_t end) {
      InFloats(job.x, job.y, begin, end,
               [&](const float* x, float* y, size_t, size_t count) { loop(x, y, count); });
    });
  }

  template <typename Input, typename Output>
  void Run(const Context& context, const PactJob<Input, Output>& job) const {
    // With the channels last, a run crosses them; otherwise it stays within one.
    const bool across = job.channels > 1 && job.plane == 1;
    const size_t run = across ? job.channels : job.plane;
    const auto runs = [&](const float* x, auto* y, size_t first, size_t total) {
      for (size_t done = 0, count; done < total; done += count) {
        count = std::min(total - done, run - (first + done) % run);
        const size_t c = (first + done) / job.plane % job.channels;
        PactParameters p = job.parameters;
        p.low += c, p.step += c, p.scale += c, p.offset += c;
        PactLoopFor(y)(x + done, y + done, count, p, across);
      }
    };
    context.ForBlocks(job.size, kFloatBlock,
                      [&](size_t begin, size_t end) { InFloats(job.x, job.y, begin, end, runs); });
  }

  void Run(const Context& context, const TableJob& job) const {
    const Lookup lookup(kernels_, job.table);
    context.ForBlocks(job.size, kByteBlock, [&](size_t begin, size_t end) {
      lookup(job.x + begin, job.y + begin, end - begin);
    });
  }

  void Run(const Context& context, const ArithmeticJob& job) const;

  void Run(const Context& context, const QuantizeJob& job) const {
    const Lookup lookup(kernels_, job.table);
    context.ForBlocks(job.size, kFloatBlock, [&](size_t begin, size_t end) {
      kernels_.quantize(job.x + begin, job.y + begin, end - begin, job.scale, job.zero);
      lookup(job.y + begin, job.y + begin, end - begin);
    });
  }

 private:
  PactLoop<float>* PactLoopFor(float*) const { return kernels_.pact; }
  PactLoop<uint8_t>* PactLoopFor(uint8_t*) const { return kernels_.pact_codes; }

  // Calls body(x, y, first, count) with float32 in the place of float16.
  template <typename Input, typename Output, typename Body>
  static void InFloats(const Input* x, Output* y, size_t begin, size_t end, Body body) {
    if constexpr (std::is_same_v<Input, float>) {
      body(x + begin, y + begin, begin, end - begin);
    } else {
      float floats[1024];
      for (size_t count; begin < end; begin += count) {
        count = std::min(end - begin, std::size(floats));
        for (size_t i = 0; i < count; ++i) floats[i] = ToFloat(x[begin + i]);
        if constexpr (std::is_same_v<Output, Half>) {
          body(floats, floats, begin, count);
          for (size_t i = 0; i < count; ++i) y[begin + i] = FromFloat<Half>(floats[i]);
        } else {
          body(floats, y + begin, begin, count);
        }
      }
    }
  }

  PointwiseKernels kernels_;
};

}  // namespace qonnx::cpu
