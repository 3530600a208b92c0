// One thread's part of a product or sum of codes.
#pragma once

#include "cuda/kernels.h"

namespace qonnx::cuda {

// Each form is a kernel of its own.
template <Form kForm>
struct FormJob : ArithmeticJob {};

template <Form kForm>
QONNX_INLINE void Share(const FormJob<kForm>& job, const Thread& thread, Shared& shared) {
  shared.table[thread.in_block] = job.table[thread.in_block];
  if (kForm == Form::kAddMul) shared.second_table[thread.in_block] = job.gate[thread.in_block];
}

// A GPU converts between integers and floats at an eighth of the rate at which it adds. Beside
// 2^23, a float's last bits are a whole number, rounded to even.
QONNX_INLINE float CodeAsFloat(uint8_t code) {
  return BitCast<float>(0x4b000000u | code) - 0x1p23f;
}
QONNX_INLINE float ShiftedCode(float value) { return fminf(fmaxf(value, 0), 255) + 0x1p23f; }

template <Form kForm>
QONNX_INLINE uint8_t Evaluate(const FormJob<kForm>& job, const Shared& shared, uint8_t a, uint8_t b,
                              uint8_t c) {
  const auto multiply = [&](float x, float y) { return ShiftedCode(Combine(job.product, x, y)); };
  const auto add = [&](float x, float y) {
    return ShiftedCode(Combine(job.sum, job.is_swapped ? y : x, job.is_swapped ? x : y));
  };
  const float x = CodeAsFloat(a), y = CodeAsFloat(b);
  float result = kForm == Form::kMul || kForm == Form::kMulAdd ? multiply(x, y) : add(x, y);
  if (kForm == Form::kMulAdd) result = add(result - 0x1p23f, CodeAsFloat(c));
  if (kForm == Form::kAddMul)
    result = multiply(result - 0x1p23f, CodeAsFloat(shared.second_table[c]));
  return shared.table[BitCast<uint32_t>(result) & 255];
}

// Where each operand has the output's element `index`.
struct Place {
  const uint8_t* operands[3];
  size_t left_in_row;

  QONNX_INLINE Place(const ArithmeticJob& job, size_t index) {
    const Broadcast& plan = job.broadcast;
    QONNX_UNROLLED for (int i = 0; i < 3; ++i) operands[i] = job.operands[i];
    left_in_row = 0;
    // Unrolled, since an index into the kernel's arguments would copy them to local memory.
    QONNX_UNROLLED for (int axis = 0; axis < Broadcast::kMostAxes; ++axis) {
      const size_t extent = plan.extents[axis], outer = index < extent ? 0 : index / extent;
      const size_t at = index - outer * extent;
      if (axis == 0) left_in_row = extent - at;
      QONNX_UNROLLED for (int i = 0; i < 3; ++i) operands[i] += at * plan.strides[i][axis];
      if ((index = outer) == 0) break;
    }
  }
};

template <Form kForm>
QONNX_INLINE void Work(const FormJob<kForm>& job, const Thread& thread, const Shared& shared) {
  using Codes = Chunk<uint8_t, kChunkBytes>;
  const auto step = [&](int operand) { return job.broadcast.strides[operand][0]; };
  const auto singles = [&](size_t index, size_t end) {
    while (index < end) {
      Place place(job, index);
      const uint8_t *a = place.operands[0], *b = place.operands[1], *c = place.operands[2];
      for (; place.left_in_row-- && index < end; a += step(0), b += step(1), c += step(2)) {
        job.y[index++] = Evaluate(job, shared, *a, *b, *c);
      }
    }
  };
  const auto whole = [&](size_t first) {
    const Place place(job, first);
    if (place.left_in_row < kChunkBytes) return singles(first, first + kChunkBytes);
    const auto load = [&](int operand) {
      if (step(operand)) return Codes::Load(place.operands[operand]);
      const uint32_t four = *place.operands[operand] * 0x01010101u;
      return BitCast<Codes>(Codes::Words{{four, four, four, four}});
    };
    const Codes a = load(0), b = load(1), c = job.OperandCount() == 3 ? load(2) : b;
    Codes y;
    QONNX_UNROLLED for (size_t i = 0; i < kChunkBytes; ++i) {
      y.values[i] = Evaluate(job, shared, a.values[i], b.values[i], c.values[i]);
    }
    y.Store(job.y + first);
  };
  ForChunks(thread, job.y, job.size, whole, [&](size_t i) { singles(i, i + 1); });
}

}  // namespace qonnx::cuda
