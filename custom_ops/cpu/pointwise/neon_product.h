// A product of codes on NEON, which multiplies and widens in one instruction.
#pragma once

#include "cpu/isa/bytes.h"
#include "jobs/pointwise.h"

namespace qonnx::cpu {
namespace {

// The same bits as Combine, whose first product is a whole number that a float holds.
void NeonProduct(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count, const Product& p) {
  const uint8x16_t a_zero = vdupq_n_u8(p.a_zero), b_zero = vdupq_n_u8(p.b_zero);
  const F scale(p.scale), y_zero(p.y_zero);
  const auto code = [&](int32x4_t product) QONNX_LAMBDA {
    return Isa::Round(Isa::ToFloats(As<I>(product)) * scale + y_zero);
  };
  const auto half = [&](uint16x8_t first, uint16x8_t second) QONNX_LAMBDA {
    const auto left = As<int16x8_t>(first), right = As<int16x8_t>(second);
    return Isa::Narrow(code(vmull_s16(vget_low_s16(left), vget_low_s16(right))),
                       code(vmull_high_s16(left, right)));
  };
  const auto step = [&](size_t i, size_t bytes) QONNX_LAMBDA {
    const auto left = As<uint8x16_t>(Isa::LoadBytes(a + i, bytes));
    const auto right = As<uint8x16_t>(Isa::LoadBytes(b + i, bytes));
    const int16x8_t low = half(vsubl_u8(vget_low_u8(left), vget_low_u8(a_zero)),
                               vsubl_u8(vget_low_u8(right), vget_low_u8(b_zero)));
    const int16x8_t high = half(vsubl_high_u8(left, a_zero), vsubl_high_u8(right, b_zero));
    Isa::StoreBytes(y + i, Isa::Narrow(low, high), bytes);
  };
  size_t i = 0;
  for (; i + kBytes <= count; i += kBytes) step(i, kBytes);
  if (i < count) step(i, count - i);
}

}  // namespace
}  // namespace qonnx::cpu
