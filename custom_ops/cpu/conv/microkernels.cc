#include "cpu/conv/depthwise_microkernel.h"
#include "cpu/isa/target.h"

namespace qonnx::cpu {
namespace {

// The compiler vectorizes it.
void Interleave(const uint8_t* __restrict x, size_t plane, size_t pixels, uint8_t* __restrict y) {
  for (size_t i = 0; i < pixels; ++i) {
    y[3 * i] = x[i], y[3 * i + 1] = x[plane + i], y[3 * i + 2] = x[2 * plane + i];
  }
}

template <typename Isa, Packing kPacking>
DepthwiseLoops DepthwiseLoopsFor() {
  if constexpr (kPacking == kPairs || (Isa::kHasQuads && !Isa::kQuadsSaturate)) {
    return {DepthwiseMicrokernel<Isa, kPacking>::Spread, DepthwiseMicrokernel<Isa, kPacking>::Run};
  } else {
    return {};
  }
}

}  // namespace

template <>
ConvConfig ConfigFor<ConvConfig, kCompiledTarget>() {
  ConvConfig config{};
  config.lanes = TargetIsa::kWidth;
  config.depthwise[kQuads] = DepthwiseLoopsFor<TargetIsa, kQuads>();
  config.depthwise[kPairs] = DepthwiseLoopsFor<TargetIsa, kPairs>();
  config.interleave = Interleave;
  return config;
}

}  // namespace qonnx::cpu
