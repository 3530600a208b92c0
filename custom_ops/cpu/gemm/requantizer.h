// From one vector of int32 accumulators to codes or floats.
#pragma once

#include "arithmetic.h"
#include "cpu/gemm/config.h"

namespace qonnx::cpu {

template <typename Isa, typename Output>
class Requantizer;

template <typename Isa>
class Requantizer<Isa, uint8_t> {
  using F = typename Isa::F;
  using I = typename Isa::I;

 public:
  QONNX_INLINE Requantizer(const Requantization& r, size_t channel)
      : scale_(Isa::Load(r.scale + channel, Isa::kWidth)), zero_(Isa::Repeat(r.y_zero)) {}

  QONNX_INLINE void Store(uint8_t* y, I sums, size_t count) const {
    // Only the upper end needs a limit: what is too low for int32 rounds to its lowest value.
    const I codes = Isa::Round(Min(Isa::ToFloats(sums) * scale_, F(255.0f)));
    Isa::StoreCodes(y, codes, zero_, count);
  }

 private:
  F scale_;
  I zero_;
};

template <typename Isa>
class Requantizer<Isa, float> {
  using F = typename Isa::F;

 public:
  QONNX_INLINE Requantizer(const Requantization& r, size_t channel)
      : scale_(Isa::Load(r.scale + channel, Isa::kWidth)),
        bias_(Isa::Load(r.float_bias + channel, Isa::kWidth)) {}

  QONNX_INLINE void Store(float* y, typename Isa::I sums, size_t count) const {
    Isa::Store(y, Isa::ToFloats(sums) * scale_ + bias_, count);
  }

 private:
  F scale_, bias_;
};

}  // namespace qonnx::cpu
