// Which lane of a warp holds which element, in the tensor-core instructions that we use.
// The emulated grid computes by these, and tests/check_fragments.cu compares them with CUTLASS's.
#pragma once

#include "arithmetic.h"

namespace qonnx::cuda {

inline constexpr int kWarpLanes = 32;

struct Element {
  int row, column;
};

// `value` counts a lane's elements through its registers, from the lowest byte. mma.m16n8k32 has
// 16 of A, 8 of B and 4 of C in each lane. mma.m8n8k16 has the first 4, 4 and 2 of those.

// Its column is k.
QONNX_INLINE constexpr Element ElementOfA(int lane, int value) {
  return {lane / 4 + value / 4 % 2 * 8, lane % 4 * 4 + value % 4 + value / 8 * 16};
}

// Its row is the result's column, and its column is k.
QONNX_INLINE constexpr Element ElementOfB(int lane, int value) {
  return {lane / 4, lane % 4 * 4 + value % 4 + value / 4 * 16};
}

QONNX_INLINE constexpr Element ElementOfC(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// ldmatrix.x4, where each lane names a row of 16 bytes: the lane whose row it is, and the byte.
QONNX_INLINE constexpr Element ElementLoaded(int lane, int value) {
  return {value / 4 * 8 + lane / 4, lane % 4 * 4 + value % 4};
}

}  // namespace qonnx::cuda
