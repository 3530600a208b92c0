// Turns four rows of floats into columns.
#pragma once

#include "cpu/isa/lanes.h"

namespace qonnx::cpu {
namespace {

// to[i * stride + r] = rows[r][first + i], for i below `count`, which is at most 4.
QONNX_INLINE void TransposeFour(const float* const* rows, size_t first, size_t count, float* to,
                                size_t stride) {
  typedef float Four __attribute__((vector_size(16)));
  if (count < 4) {
    for (size_t i = first; i < first + count; ++i, to += stride) {
      StoreWhole(to, Four{rows[0][i], rows[1][i], rows[2][i], rows[3][i]});
    }
    return;
  }
  const Four a = Whole<Four>(rows[0] + first), b = Whole<Four>(rows[1] + first);
  const Four c = Whole<Four>(rows[2] + first), d = Whole<Four>(rows[3] + first);
  const Four ab01{a[0], b[0], a[1], b[1]}, ab23{a[2], b[2], a[3], b[3]};
  const Four cd01{c[0], d[0], c[1], d[1]}, cd23{c[2], d[2], c[3], d[3]};
  StoreWhole(to, Four{ab01[0], ab01[1], cd01[0], cd01[1]});
  StoreWhole(to + stride, Four{ab01[2], ab01[3], cd01[2], cd01[3]});
  StoreWhole(to + 2 * stride, Four{ab23[0], ab23[1], cd23[0], cd23[1]});
  StoreWhole(to + 3 * stride, Four{ab23[2], ab23[3], cd23[2], cd23[3]});
}

}  // namespace
}  // namespace qonnx::cpu
