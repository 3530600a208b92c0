// A RowQuantizer on one vector.
#pragma once

#include "cpu/isa/lanes.h"
#include "jobs/quantizer.h"

namespace qonnx::cpu {
namespace {

class Quantize {
 public:
  QONNX_INLINE explicit Quantize(const RowQuantizer& q)
      : factors_(q.factors),
        step_(q.step),
        low_(static_cast<float>(q.low - q.zero)),
        high_(static_cast<float>(q.high - q.zero)),
        zero_(Isa::Repeat(q.zero)) {}

  QONNX_INLINE void Store(uint8_t* y, F x, size_t place, size_t count) const {
    const F steps = x * Isa::Load(factors_ + place, count) / step_;
    Isa::StoreCodes(y, Isa::Round(Min(Max(steps, low_), high_)), zero_, count);
  }

 private:
  const float* factors_;
  F step_, low_, high_;
  I zero_;
};

}  // namespace
}  // namespace qonnx::cpu
