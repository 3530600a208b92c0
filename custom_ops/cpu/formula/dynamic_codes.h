// Rounds floats to the grid that spans them, on onnxruntime's thread pool.
#pragma once

#include "abi/context.h"
#include "cpu/formula/config.h"

namespace qonnx::cpu {

class DynamicRounding {
 public:
  void Run(const Context& context, const DynamicCodesJob& job) const {
    constexpr size_t kBlock = 32 << 10;
    std::vector<Extremes> parts((job.size + kBlock - 1) / kBlock);
    context.ForBlocks(job.size, kBlock, [&](size_t begin, size_t end) {
      parts[begin / kBlock] = config_.extremes(job.x + begin, end - begin);
    });
    Extremes all{};
    for (const Extremes& part : parts) all.Include(part);
    job.WriteGrid(all);
    context.ForBlocks(job.size, kBlock, [&](size_t begin, size_t end) {
      config_.quantize(job.x + begin, end - begin, *job.scale, *job.zero, job.y + begin);
    });
  }

 private:
  FormulaConfig config_ = SelectConfig<FormulaConfig>();
};

}  // namespace qonnx::cpu
