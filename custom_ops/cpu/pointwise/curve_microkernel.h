// Maps codes through a function that is stretched otherwise for each channel.
#pragma once

#include "cpu/isa/bytes.h"
#include "cpu/pointwise/config.h"

namespace qonnx::cpu {
namespace {

// Four vectors that take each step together, so that none waits for its own last one.
struct FourVectors {
  F parts[4];

  template <typename Make>
  static QONNX_INLINE FourVectors Of(Make make) {
    return {{make(0), make(1), make(2), make(3)}};
  }
  QONNX_INLINE F operator[](size_t i) const { return parts[i]; }
};

#define QONNX_EACH(...) FourVectors::Of([&](size_t i) QONNX_LAMBDA { return __VA_ARGS__; })

// 1 + 2^x as in Exp2, for x up to 127.
QONNX_INLINE FourVectors OnePlusExp2(const FourVectors& given) {
  const auto x = QONNX_EACH(Max(given[i], F(-126.0f)));
  const auto whole = QONNX_EACH(x[i] + F(kExp2Shift));
  const auto part = QONNX_EACH(x[i] - (whole[i] - F(kExp2Shift)));
  auto y = QONNX_EACH(Fma(F(kExp2Minimax[0]), part[i], F(kExp2Minimax[1])));
  QONNX_UNROLLED for (size_t n = 2; n < 6; ++n) y =
      QONNX_EACH(Fma(y[i], part[i], F(kExp2Minimax[n])));
  return QONNX_EACH(Fma(y[i], As<F>(As<Words>(whole[i]) << 23), F(1.0f)));
}

template <CurveShape kShape>
QONNX_INLINE FourVectors OnCurve(const FourVectors& centred, const float* slopes,
                                 const float* gains) {
  const auto line = [&](const float* factors) QONNX_LAMBDA {
    return QONNX_EACH(centred[i] * Isa::Load(factors + i * kWidth, kWidth));
  };
  if constexpr (kShape == kHardSwishCurve) {
    const auto x = QONNX_EACH(Fma(centred[i], Isa::Load(slopes + i * kWidth, kWidth), F(0.5f)));
    const auto gate = QONNX_EACH(Min(Max(x[i], F(0.0f)), F(1.0f))), y = line(gains);
    return QONNX_EACH(y[i] * gate[i]);
  } else if constexpr (kShape == kSiluCurve) {
    const auto divisor = OnePlusExp2(line(slopes)), y = line(gains);
    return QONNX_EACH(y[i] / divisor[i]);
  } else {
    return line(gains);
  }
}

template <CurveShape kShape>
void MapByCurve(uint8_t* codes, size_t count, const Curves& given) {
  static_assert(kBytes <= Curves::kOverhang);
  const Curves curves = given;
  const I zero = Isa::Repeat(PackPair(curves.y_zero, curves.y_zero));
  const Bytes least = Bytes{} + curves.least, most = Bytes{} + curves.most;
  const size_t advance = kBytes % curves.channels;
  size_t channel = 0;
  const auto map = [&](uint8_t* x) QONNX_LAMBDA {
    const auto centred =
        QONNX_EACH(Isa::ToFloats(Isa::template Widen<0>(x + i * kWidth)) - F(curves.x_zero));
    const auto y = OnCurve<kShape>(centred, curves.slopes + channel, curves.gains + channel);
    const I packed = Isa::PackInOrder(Isa::Round(y[0]), Isa::Round(y[1]), Isa::Round(y[2]),
                                      Isa::Round(y[3]), zero);
    const Bytes raised = Larger(As<Bytes>(packed), least);
    StoreWhole(x, raised < most ? raised : most);
    if ((channel += advance) >= curves.channels) channel -= curves.channels;
  };
  size_t first = 0;
  for (; first + kBytes <= count; first += kBytes) map(codes + first);
  if (first == count) return;
  uint8_t last[kBytes] = {};
  std::memcpy(last, codes + first, count - first);
  map(last);
  std::memcpy(codes + first, last, count - first);
}

#undef QONNX_EACH

}  // namespace
}  // namespace qonnx::cpu
