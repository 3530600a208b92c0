// Rows of floats times a panel of unsigned codes, with a scale and a zero point for each group.
#pragma once

#include "cpu/linear/epilogue.h"
#include "cpu/linear/float_microkernel.h"

namespace qonnx::cpu {
namespace {

// Three signed bytes hold this and no more.
constexpr float kLargestFixed = 0x7f7f00;

// The last group is padded with zeros to a multiple of 8.
inline void ToFixedPoint(const float* x, size_t depth, size_t group, const FixedPointRow& row) {
  int8_t* digits = row.digits;
  for (size_t first = 0, g = 0; first < depth; first += group, ++g) {
    const size_t size = Least(group, depth - first);
    F largest(1e-30f), poison(0.0f), sum(0.0f);
    ForVectors(size, [&](size_t i, size_t count) QONNX_LAMBDA {
      const F value = Isa::Load(x + first + i, count);
      largest = Max(Abs(value), largest);
      poison = poison + (value - value);
    });
    const float inverse = kLargestFixed / LargestLane(largest);
    constexpr size_t kRun = kWidth > 8 ? kWidth : 8;
    for (size_t i = 0; i < size; i += kRun) {
      alignas(64) uint32_t fixed[kRun] = {};
      ForVectors(Least(kRun, size - i), [&](size_t j, size_t count) QONNX_LAMBDA {
        const F steps = Isa::Load(x + first + i + j, count) * F(inverse);
        const I whole = Isa::Round(Max(steps, F(-kLargestFixed)));
        sum = sum + Isa::ToFloats(whole);
        StoreWhole(fixed + j, (As<Words>(whole) + 0x808080) ^ 0x808080);
      });
      typedef int8_t Sixteen __attribute__((vector_size(16)));
      for (size_t j = 0; j < Least(kRun, (size - i + 7) / 8 * 8); j += 4, digits += 12) {
        const Sixteen b = Whole<Sixteen>(fixed + j);
        const Sixteen by_digit{b[0], b[4], b[8],  b[12], b[1], b[5], b[9],  b[13],
                               b[2], b[6], b[10], b[14], b[3], b[7], b[11], b[15]};
        std::memcpy(digits, &by_digit, 12);
      }
    }
    // A NaN or an infinity makes the step NaN.
    row.groups[2 * g] = 1 / inverse + SumOfLanes(poison);
    row.groups[2 * g + 1] = SumOfLanes(sum);
  }
}

template <size_t kBits>
class GroupedMicrokernel {
  // The rows of the matrix that one quad holds.
  static constexpr size_t kQuadDepth = 32 / kBits;
  static constexpr Packing kPacking = kBits == 4 || !Isa::kQuadsSaturate ? kQuads : kPairs;

 public:
  // For many rows. It dequantizes a slice of the panel, which stays in the first cache.
  static void ByFloats(const GroupedBlock& block, const Epilogue& epilogue) {
    float *slice = block.scratch, *sums = slice + kFloatDepth * kPanel;
    for (size_t r = 0; r < epilogue.rows; ++r) {
      std::memcpy(sums + r * kPanel, block.start, kPanel * sizeof(float));
    }
    for (size_t first = 0; first < block.depth; first += kFloatDepth) {
      const size_t depth = Least(kFloatDepth, block.depth - first);
      Dequantize(block, first, first + depth,
                 [&](size_t k, size_t i, size_t v, F weights) QONNX_LAMBDA {
                   StoreWhole(slice + (k + i - first) * kPanel + v * kWidth, weights);
                 });
      MultiplyFloats({block.x + first, block.depth, epilogue.rows, depth, slice, epilogue.channels,
                      sums, kPanel, true});
    }
    Finish(epilogue, sums, 0, epilogue.rows);
  }

  // As onnxruntime sums one row: four rounded products at a time.
  static void OneRowInOrder(const GroupedBlock& block, const Epilogue& epilogue) {
    F sums[kPanelVectors], four[kPanelVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
      four[v] = sums[v] = Whole<F>(block.start + v * kWidth) + F(0.0f);
    }
    const float* x = block.x;
    Dequantize(block, 0, block.depth, [&](size_t k, size_t i, size_t v, F weights) QONNX_LAMBDA {
      const F product = F(x[k + i]) * weights;
      four[v] = i % 4 == 0 ? product : four[v] + product;
      if (i % 4 == 3) sums[v] = sums[v] + four[v];
    });
    alignas(64) float row[kPanel];
    QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
      Isa::Store(row + v * kWidth, sums[v], kWidth);
    }
    Finish(epilogue, row, 0, 1);
  }

  // As onnxruntime sums one row times a transposed matrix: in eight lanes, which it then adds up.
  static void OneRowInLanes(const GroupedBlock& block, const Epilogue& epilogue) {
    alignas(64) float lanes[8][kPanel] = {}, row[kPanel];
    const float* x = block.x;
    Dequantize(block, 0, block.depth, [&](size_t k, size_t i, size_t v, F weights) QONNX_LAMBDA {
      float* sum = lanes[kQuadDepth == 8 ? i : k % 8 + i] + v * kWidth;
      StoreWhole(sum, Whole<F>(sum) + F(x[k + i]) * weights);
    });
    const auto finish = [&](size_t c, auto add_four) QONNX_LAMBDA {
      row[c] = (add_four(lanes[0][c], lanes[1][c], lanes[2][c], lanes[3][c]) +
                add_four(lanes[4][c], lanes[5][c], lanes[6][c], lanes[7][c])) +
               (block.start[c] + 0.0f);
    };
    for (size_t c = 0; c < kPanel; ++c) {
      finish(c, [](float a, float b, float d, float e) { return a + b + d + e; });
    }
    // It takes four channels at a time, and adds up a single one that is left in another order.
    if (epilogue.channels % 4 == 1) {
      finish(epilogue.channels - 1,
             [](float a, float b, float d, float e) { return (a + b) + (d + e); });
    }
    Finish(epilogue, row, 0, 1);
  }

  // For a few rows. Three integer products of each code still keep up with memory.
  static void ByDigits(const GroupedBlock& block, const Epilogue& epilogue) {
    for (size_t r = 0; r < epilogue.rows; ++r) {
      alignas(64) float row[kPanel];
      RowByDigits(block, block.fixed[r], row);
      Finish(epilogue, row, r, 1);
    }
  }

 private:
  static QONNX_INLINE F Zeros(const GroupedBlock& block, size_t at) {
    return Isa::ToFloats(Isa::Widen<0>(block.zero + at));
  }

  // Calls take(k, i, vector, weights) for each row k + i from `begin`, a multiple of 8, to `end`.
  template <typename Take>
  static QONNX_INLINE void Dequantize(const GroupedBlock block, size_t begin, size_t end,
                                      Take take) {
    const uint8_t* weights = block.weights + begin / kQuadDepth * kQuadBytes;
    for (size_t k = begin, g = begin / block.group; k < end; ++g) {
      F scale[kPanelVectors], zero[kPanelVectors];
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        scale[v] = Isa::Load(block.scale + g * kPanel + v * kWidth, kWidth);
        zero[v] = Zeros(block, g * kPanel + v * kWidth) + F(0x1p23f);
      }
      for (const size_t last = Least(end, (g + 1) * block.group); k < last; k += kQuadDepth) {
        PrefetchQuads(weights);
        QONNX_UNROLLED for (size_t i = 0; i < kQuadDepth; ++i) {
          if (k + i == last) break;
          QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
            const Words quad = Whole<Words>(weights + 4 * v * kWidth);
            // These bits are the float 2^23 + code.
            const Words code =
                ((quad >> (i % 4 * 8 + i / 4 * 4)) & ((1 << kBits) - 1)) | 0x4b000000;
            take(k, i, v, (As<F>(code) - zero[v]) * scale[v]);
          }
        }
        weights += kQuadBytes;
      }
    }
  }

  static void RowByDigits(const GroupedBlock block, const FixedPointRow x, float* y) {
    F totals[kPanelVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
      totals[v] = Whole<F>(block.start + v * kWidth);
    }
    const uint8_t* weights = block.weights;
    const int8_t* digits = x.digits;
    for (size_t k = 0, g = 0; k < block.depth; ++g) {
      I sums[kPanelVectors][3];
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        sums[v][0] = sums[v][1] = sums[v][2] = Isa::Repeat(0);
        __builtin_prefetch(block.scale + (g + 4) * kPanel + v * kWidth, 0, 2);
      }
      __builtin_prefetch(block.zero + (g + 4) * kPanel, 0, 2);
      const size_t last = Least(block.depth, k + block.group);
      do {
        PrefetchQuads(weights);
        QONNX_UNROLLED for (size_t part = 0; part < kQuadDepth / 4; ++part, digits += 12) {
          QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
            Words codes = Whole<Words>(weights + 4 * v * kWidth);
            if constexpr (kBits == 4) codes = (codes >> 4 * part) & 0x0f0f0f0f;
            QONNX_UNROLLED for (size_t d = 0; d < 3; ++d) {
              sums[v][d] =
                  AddProducts<kPacking>(sums[v][d], As<I>(codes), RepeatQuad(digits + 4 * d));
            }
          }
        }
        weights += kQuadBytes;
      } while ((k += kQuadDepth) < last);
      const F step(x.groups[2 * g]), less_sum(-x.groups[2 * g + 1]);
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        const size_t at = g * kPanel + v * kWidth;
        F sum = Fma(Zeros(block, at), less_sum, Isa::ToFloats(sums[v][2]) * F(65536.0f));
        sum = Fma(Isa::ToFloats(sums[v][1]), F(256.0f), sum + Isa::ToFloats(sums[v][0]));
        totals[v] = Fma(sum * step, Isa::Load(block.scale + at, kWidth), totals[v]);
      }
    }
    QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
      Isa::Store(y + v * kWidth, totals[v], kWidth);
    }
  }
};

}  // namespace
}  // namespace qonnx::cpu
