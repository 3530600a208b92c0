// The transforms of Winograd's convolution, for tiles of kSide by kSide outputs. Their arithmetic
// wraps round. winograd.cc says why the result is exact.
#pragma once

#include "cpu/conv/config.h"
#include "cpu/gemm/requantizer.h"

namespace qonnx::cpu {
namespace {

template <typename Vector>
QONNX_INLINE void TransformInputs(Vector (&d)[4]) {
  const Vector a = d[0], b = d[1], c = d[2];
  d[0] = a - c, d[1] = b + c, d[2] = c - b, d[3] = b - d[3];
}

template <typename Vector>
QONNX_INLINE void TransformInputs(Vector (&d)[6]) {
  const Vector even = d[4] - d[2], odd = d[3] - d[1];
  const Vector far_even = d[4] - (d[2] << 2), far_odd = d[3] - (d[1] << 2);
  d[0] = ((d[0] - d[2]) << 2) + even, d[5] = d[5] - d[3] - (odd << 2);
  d[1] = far_even + far_odd, d[2] = far_even - far_odd;
  d[3] = even + odd + odd, d[4] = even - odd - odd;
}

// The outputs replace the first products.
QONNX_INLINE void TransformProducts(Words (&m)[4]) {
  m[0] = m[0] + m[1] + m[2], m[1] = m[1] - m[2] - m[3];
}

QONNX_INLINE void TransformProducts(Words (&m)[6]) {
  const Words even = m[1] + m[2], odd = m[1] - m[2], far_even = m[3] + m[4];
  const Words far_odd = (m[3] - m[4]) + (m[3] - m[4]);
  m[0] = m[0] + even + far_even, m[1] = odd + far_odd;
  m[2] = even + (far_even << 2), m[3] = odd + ((far_odd + m[5]) << 2);
}

template <size_t kSide, typename Vector>
void WinogradInputs(const WinogradInput& given) {
  constexpr size_t kSize = kSide + 2;
  const WinogradInput input = given;  // A local copy cannot alias the planes.
  size_t down = input.first_tile / input.tiles_across,
         across = input.first_tile % input.tiles_across;
  for (size_t tile = 0; tile < input.tiles; ++tile) {
    const uint8_t* x = input.x + kSide * (down * input.line_bytes + across * input.pixel_bytes);
    if (++across == input.tiles_across) across = 0, ++down;
    // What the last vector writes too much, the next tile overwrites.
    for (size_t at = 0; at < input.pixel_bytes; at += sizeof(Vector)) {
      Vector rows[kSize][kSize];
      const uint8_t* line = x + at;
      QONNX_UNROLLED for (size_t i = 0; i < kSize; ++i, line += input.line_bytes) {
        QONNX_UNROLLED for (size_t j = 0; j < kSize; ++j) {
          rows[i][j] = Whole<Vector>(line + j * input.pixel_bytes);
        }
        TransformInputs(rows[i]);
      }
      uint8_t* to = input.planes + tile * input.pixel_bytes + at;
      QONNX_UNROLLED for (size_t j = 0; j < kSize; ++j) {
        Vector column[kSize];
        QONNX_UNROLLED for (size_t i = 0; i < kSize; ++i) column[i] = rows[i][j];
        TransformInputs(column);
        QONNX_UNROLLED for (size_t i = 0; i < kSize; ++i, to += input.plane_bytes) {
          if constexpr (std::is_same_v<Vector, Bytes>) {
            if (i != 1 || j != 1) column[i] += input.offset;
          }
          StoreWhole(to, column[i]);
        }
      }
    }
  }
}

// Undoes the factor by which the weights were made whole: 2 * 2, or 24 * 24 = 9 * 64.
template <size_t kSide>
QONNX_INLINE Words Unscaled(Words sums) {
  typedef int32_t Ints __attribute__((vector_size(sizeof(Words))));
  constexpr uint32_t kInverseOfNine = 0x38e38e39;
  if constexpr (kSide == 2) return As<Words>(As<Ints>(sums) >> 2);
  return As<Words>(As<Ints>(sums * kInverseOfNine) >> 6);
}

template <size_t kSide>
void WinogradOutputs(const WinogradOutput& given) {
  constexpr size_t kSize = kSide + 2;
  const WinogradOutput output = given;  // A local copy cannot alias the results.
  for (size_t c = 0; c < output.results.channels; c += kWidth) {
    Results results = output.results;
    results.scale += c, results.channels = Least(kWidth, results.channels - c);
    if (results.factors) results.factors += c, results.late_bias += c;
    if (results.sums) results.sums += c;
    if (results.codes) results.codes += c;
    size_t top = output.first_tile / output.tiles_across * kSide;
    size_t left = output.first_tile % output.tiles_across * kSide;
    for (size_t tile = 0; tile < output.tiles; ++tile) {
      const int32_t* from = output.planes + tile * output.tile_size + c;
      Words columns[kSize][kSize];
      QONNX_UNROLLED for (size_t j = 0; j < kSize; ++j) {
        QONNX_UNROLLED for (size_t i = 0; i < kSize; ++i, from += output.plane_size) {
          columns[j][i] = Whole<Words>(from);
        }
        TransformProducts(columns[j]);
      }
      QONNX_UNROLLED for (size_t i = 0; i < kSide; ++i) {
        if (top + i >= output.rows) break;
        Words row[kSize];
        QONNX_UNROLLED for (size_t j = 0; j < kSize; ++j) row[j] = columns[j][i];
        TransformProducts(row);
        I sums[kSide][1];
        QONNX_UNROLLED for (size_t j = 0; j < kSide; ++j) {
          sums[j][0] = As<I>(Unscaled<kSide>(row[j]) + Whole<Words>(results.bias + c));
        }
        StoreTile(sums, results, (top + i) * output.columns + left,
                  Least(kSide, output.columns - left));
      }
      if ((left += kSide) >= output.columns) left = 0, top += kSide;
    }
  }
}

}  // namespace
}  // namespace qonnx::cpu
