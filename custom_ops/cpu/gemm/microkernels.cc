#include "cpu/gemm/microkernel.h"
#include "cpu/isa/target.h"

namespace qonnx::cpu {
namespace {

// The compiler vectorizes it.
uint8_t LargestCode(const uint8_t* x, size_t count) {
  uint8_t largest = 0;
  for (size_t i = 0; i < count; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

template <typename Isa, Packing kPacking>
void AddMicrokernels(GemmConfig& config) {
  if constexpr (kPacking == kPairs || Isa::kHasQuads) {
    config.to_codes[kPacking] = GemmMicrokernel<Isa, kPacking, uint8_t>::Run;
    config.to_floats[kPacking] = GemmMicrokernel<Isa, kPacking, float>::Run;
  }
}

}  // namespace

template <>
GemmConfig ConfigFor<GemmConfig, kCompiledTarget>() {
  GemmConfig config{};
  config.lanes = TargetIsa::kWidth;
  config.panel_vectors = TargetIsa::kTileVectors;
  config.quads_saturate = TargetIsa::kQuadsSaturate;
  config.largest_code = LargestCode;
  AddMicrokernels<TargetIsa, kPairs>(config);
  AddMicrokernels<TargetIsa, kQuads>(config);
  return config;
}

}  // namespace qonnx::cpu
