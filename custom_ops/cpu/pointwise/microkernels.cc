#include "cpu/isa/target.h"
#include "cpu/pointwise/code_microkernels.h"
#include "cpu/pointwise/curve_microkernel.h"
#include "cpu/pointwise/float_microkernels.h"
#ifdef QONNX_COMPILE_NEON
#include "cpu/pointwise/neon_product.h"
#endif

namespace qonnx::cpu {

template <>
PointwiseConfig ConfigFor<PointwiseConfig, kCompiledTarget>() {
  using OnFloats = FloatLoops<TargetIsa>;
  using OnCodes = CodeLoops<TargetIsa>;
  PointwiseConfig config{};
  config.hard_sigmoid = OnFloats::HardSigmoidLoop;
  config.hard_swish = OnFloats::HardSwishLoop;
  config.pact = OnFloats::Pact<float>;
  config.pact_codes = OnFloats::Pact<uint8_t>;
  config.scaled_codes = OnFloats::ScaledCodes;
  config.quantize = OnFloats::Quantize;
  config.sum_codes = OnCodes::SumCodes;
  config.average_sums = OnCodes::AverageSums;
  config.clamp = OnCodes::Clamp;
  config.curves[kHardSwishCurve] = MapByCurve<kHardSwishCurve>;
  config.curves[kSiluCurve] = MapByCurve<kSiluCurve>;
  config.curves[kStraightCurve] = MapByCurve<kStraightCurve>;
  config.multiply = OnCodes::Apply<Product>;
  config.multiply_channels = OnCodes::MultiplyChannels;
  config.add = OnCodes::Apply<Sum>;
  config.sum_pixels = OnCodes::SumPixels;
#ifdef QONNX_COMPILE_NEON
  config.multiply = NeonProduct;
#endif
  return config;
}

}  // namespace qonnx::cpu
