#include "cpu/gemm/lookup_tile.h"
#include "cpu/gemm/microkernel.h"
#include "cpu/gemm/narrow_tile.h"
#ifdef QONNX_COMPILE_NEON
#include "cpu/gemm/neon_tiles.h"
#elif defined(QONNX_COMPILE_AVX512VNNI) && defined(QONNX_ASSEMBLES_AMX)
#include "cpu/gemm/amx_tile.h"
#elif defined(QONNX_COMPILE_PORTABLE) && defined(QONNX_EMULATE_AMX)
#include "cpu/gemm/amx_tile.h"
#include "tests/emulation/amx.h"
#endif

namespace qonnx::cpu {
namespace {

uint8_t LargestCode(const uint8_t* x, size_t count, uint8_t limit) {
  constexpr size_t kBlock = 2048;
  uint8_t largest = 0;
  for (size_t first = 0; first < count; first += kBlock) {
    // The compiler vectorizes it.
    const size_t end = Least(count, first + kBlock);
    for (size_t i = first; i < end; ++i) largest = x[i] > largest ? x[i] : largest;
    if (largest > limit) return 255;
  }
  return largest;
}

template <typename On>
void AddShortSums(GemmConfig& config) {
  if constexpr (On::kQuadsSaturate) {
    config.multiply[kShortQuads] = Multiply<kShortQuads>;
    config.multiply_narrow = NarrowTile<On>::Multiply;
    config.narrow_bytes = NarrowTile<On>::Size, config.pack_narrow = NarrowTile<On>::Pack;
  }
}

}  // namespace

template <>
GemmConfig ConfigFor<GemmConfig, kCompiledTarget>() {
  GemmConfig config{};
  config.lanes = kWidth;
  config.panel_vectors = Isa::kTileVectors;
  config.quads_saturate = Isa::kQuadsSaturate;
  config.quads_together = 1;
  config.largest_code = LargestCode;
  config.has_quads = Isa::kHasQuads;
  config.multiply[kPairs] = Multiply<kPairs>, config.multiply[kQuads] = Multiply<kQuads>;
  AddShortSums<Isa>(config);
  AddLookups<Isa>(config);
  config.step_cost[kQuads] = Isa::kQuadsSaturate ? 2.1f : 1;
  config.step_cost[kPairs] = config.step_cost[kShortQuads] = Isa::kQuadsSaturate ? 1.2f : 1;
#ifdef QONNX_COMPILE_NEON
  UseArmDots(config);
#elif defined(QONNX_COMPILE_AVX512VNNI) && defined(QONNX_ASSEMBLES_AMX)
  UseAmx<Amx>(config);
#elif defined(QONNX_COMPILE_PORTABLE) && defined(QONNX_EMULATE_AMX)
  UseAmx<EmulatedAmx>(config);
#endif
  return config;
}

}  // namespace qonnx::cpu
