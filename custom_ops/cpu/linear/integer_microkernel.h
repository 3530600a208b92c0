// Runs the GEMM on batches of rows, and takes their sums to results while they are in the cache.
#pragma once

#include "cpu/linear/epilogue.h"

namespace qonnx::cpu {
namespace {

// In place, from the GEMM's sums to the products, or to whole sums if those are the result.
// Unsigned, since the sums wrap round as onnxruntime's do.
QONNX_INLINE void Scale(const IntegerBlock& block, size_t first, size_t rows, bool keeps_sums,
                        float* sums) {
  const uint32_t* const x_sums = block.x_sums;
  for (size_t c = 0; c < kPanel; c += kWidth) {
    const Words offset = Whole<Words>(block.offset + c) -
                         Whole<Words>(block.w_sums + c) * static_cast<uint32_t>(block.x_zero);
    const Words w_zero = Whole<Words>(block.w_zero + c);
    const F scale = Whole<F>(block.scale + c) * F(block.x_scale);
    for (size_t r = 0; r < rows; ++r) {
      float* const at = sums + r * kPanel + c;
      Words sum = Whole<Words>(at) + offset;
      if (x_sums) sum -= w_zero * x_sums[first + r];
      keeps_sums ? StoreWhole(at, sum) : StoreWhole(at, Isa::ToFloats(As<I>(sum)) * scale);
    }
  }
}

inline void MultiplyIntegers(const IntegerBlock& block, const Epilogue& epilogue) {
  alignas(64) static constexpr int32_t kNoBias[kPanel] = {};
  alignas(64) float sums[kBatchRows * kPanel];
  GemmBlock gemm = block.gemm;
  gemm.results.bias = kNoBias, gemm.results.sums = reinterpret_cast<int32_t*>(sums);
  gemm.results.channels = gemm.results.stride = kPanel;
  for (size_t first = 0; first < epilogue.rows; first += kBatchRows) {
    const size_t rows = Least(kBatchRows, epilogue.rows - first);
    gemm.rows.count = gemm.rows.per_line = rows;
    gemm.earlier_rows = first, gemm.later_rows = epilogue.rows - first - rows;
    PrefetchRows(epilogue, first, rows);
    block.multiply(gemm);
    Scale(block, first, rows, epilogue.result == Result::kSums, sums);
    Finish(epilogue, sums, first, rows);
    gemm.rows.first += block.batch_step;
  }
}

}  // namespace
}  // namespace qonnx::cpu
