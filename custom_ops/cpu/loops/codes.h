// The pointwise loops on uint8 codes. An output may be one of the inputs.
#pragma once

#include "cpu/kernels.h"

namespace qonnx::cpu {

template <typename Isa>
struct CodeLoops {
  using I = typename Isa::I;

  template <typename Parameters>
  static void Apply(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count,
                    const Parameters& parameters) {
    constexpr size_t kBytes = sizeof(I);
    const Parameters p = parameters;  // A local copy cannot alias `y`.
    const auto step = [&](size_t i, size_t bytes) __attribute__((always_inline)) {
      const I left = Isa::LoadBytes(a + i, bytes), right = Isa::LoadBytes(b + i, bytes);
      const auto quarter = [&](int part) __attribute__((always_inline)) {
        return Isa::Round(Combine(p, Isa::ToFloats(Isa::Unpack(left, part)),
                                  Isa::ToFloats(Isa::Unpack(right, part))));
      };
      Isa::StoreBytes(y + i, Isa::Pack(quarter(0), quarter(1), quarter(2), quarter(3)), bytes);
    };
    size_t i = 0;
    for (; i + kBytes <= count; i += kBytes) step(i, kBytes);
    if (i < count) step(i, count - i);
  }

  // The compiler vectorizes these two.
  static void Clamp(const uint8_t* x, uint8_t* y, size_t count, uint8_t least, uint8_t most) {
    for (size_t i = 0; i < count; ++i) {
      const uint8_t raised = x[i] < least ? least : x[i];
      y[i] = raised > most ? most : raised;
    }
  }

  static uint8_t Largest(const uint8_t* x, size_t count) {
    uint8_t largest = 0;
    for (size_t i = 0; i < count; ++i) largest = x[i] > largest ? x[i] : largest;
    return largest;
  }
};

}  // namespace qonnx::cpu
