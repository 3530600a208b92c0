// Rows that are rounded to int8 in blocks, times a panel of unsigned codes in the same blocks.
#pragma once

#include "cpu/linear/epilogue.h"

namespace qonnx::cpu {
namespace {

QONNX_INLINE F Silu(F x) {
  return x / (F(1.0f) + Exp2(Min(Max(x * F(-1.44269504f), F(-126.0f)), F(126.0f))));
}

inline void Gate(const float* x, const float* factors, size_t size, float* y) {
  ForVectors(size, [&](size_t i, size_t count) QONNX_LAMBDA {
    Isa::Store(y + i, Silu(Isa::Load(x + i, count)) * Isa::Load(factors + i, count), count);
  });
}

// As onnxruntime's MatMulNBits rounds them. `x` has whole blocks.
inline void RoundInBlocks(const float* x, size_t depth, size_t block, int8_t* codes, Run* runs) {
  const size_t run = Least(block, kLongestRun);
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(codes);
  for (size_t first = 0; first < depth; first += block) {
    F largest(1e-30f);
    for (size_t i = first; i < first + block; i += kWidth) {
      largest = Max(Abs(Whole<F>(x + i)), largest);
    }
    const float peak = LargestLane(largest);
    const F inverse(127 / peak);
    for (size_t start = first; start < first + block; start += run) {
      F sum(0.0f);
      for (size_t i = start; i < start + run; i += kWidth) {
        const F value = Whole<F>(x + i);
        const I whole = Isa::Round(Max(value * inverse, F(-127.0f)));
        sum = sum + (Isa::ToFloats(whole) + (value - value));
        Isa::StoreCodes(bytes + i, whole, Isa::Repeat(128), kWidth);
      }
      // A NaN or an infinity makes the sum NaN, and with it the results.
      const float total = SumOfLanes(sum);
      *runs++ = total == total ? Run{peak / 127, -static_cast<int32_t>(total)} : Run{total, 0};
    }
  }
  for (size_t i = 0; i < depth; ++i) bytes[i] ^= 0x80;
}

template <size_t kBits, size_t kRun, bool kHasZeros>
class BlockMicrokernel {
  // The rows of the matrix that one quad holds.
  static constexpr size_t kQuadDepth = 32 / kBits;
  // 32 products of a nibble and a byte fit the two 16-bit halves of a lane.
  static constexpr bool kInShorts = kBits == 4 && Isa::kQuadsSaturate;
  static constexpr Packing kPacking = Isa::kQuadsSaturate ? kPairs : kQuads;
  // The integer sums and the float ones both stay in registers.
  static constexpr size_t kTileRows = 3;

 public:
  static void Multiply(const BlockProduct& product, const Epilogue& epilogue) {
    alignas(64) float sums[kBatchRows * kPanel];
    for (size_t first = 0; first < epilogue.rows; first += kBatchRows) {
      const size_t rows = Least(kBatchRows, epilogue.rows - first);
      for (size_t r = 0; r < rows; r += kTileRows) {
        WithConstant<kTileRows>(Least(kTileRows, rows - r), [&](auto count) QONNX_LAMBDA {
          constexpr size_t kRows = decltype(count)::value;
          (first + r ? Tile<kRows, false> : Tile<kRows, true>)(product, first + r,
                                                               sums + r * kPanel);
        });
      }
      Finish(epilogue, sums, first, rows);
    }
  }

 private:
  template <typename On = Isa>
  static QONNX_INLINE I Add(I sums, I weights, I codes) {
    if constexpr (kInShorts) {
      return On::AddBytePairs(sums, weights, codes);
    } else {
      return AddProducts<kPacking>(sums, weights, codes);
    }
  }

  // What the weights' zero points take from a run's sums.
  static QONNX_INLINE I Start(const Run& run, const uint8_t* zeros) {
    if constexpr (kHasZeros) {
      return Isa::AddPairs(Isa::Repeat(0), Isa::Widen<0>(zeros), Isa::Repeat(run.less_sum));
    } else {
      return Isa::Repeat(run.less_sum * (1 << (kBits - 1)));
    }
  }

  // The first tile fetches the weights from memory, and the others find them in the cache.
  template <size_t kRows, bool kFetches>
  __attribute__((noinline)) static void Tile(const BlockProduct& product, size_t first, float* y) {
    const BlockProduct p = product;
    const size_t run_count = p.depth / kRun;
    F totals[kRows][kPanelVectors];
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) totals[r][v] = F(0.0f);
    }
    const int8_t* codes = p.codes + first * p.depth;
    const uint8_t* weights = p.weights;
    const Run* runs = p.runs + first * run_count;
    for (size_t k = 0; k < p.depth; k += kRun, codes += kRun, ++runs) {
      const size_t at = (k >> p.block_bits) * kPanel;
      const auto start = [&](size_t r, size_t v) QONNX_LAMBDA {
        return Start(runs[r * run_count], kHasZeros ? p.zero + at + v * kWidth : nullptr);
      };
      I sums[kRows][kPanelVectors];
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        if (kFetches) __builtin_prefetch(p.scale + at + 4 * kPanel + v * kWidth, 0, 2);
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          sums[r][v] = kInShorts ? Isa::Repeat(0) : start(r, v);
        }
      }
      _Pragma("GCC unroll 2") for (size_t i = 0; i < kRun; i += kQuadDepth) {
        if (kFetches) PrefetchQuads(weights);
        QONNX_UNROLLED for (size_t part = 0; part < kQuadDepth / 4; ++part) {
          QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
            Words quad = Whole<Words>(weights + 4 * v * kWidth);
            if constexpr (kBits == 4) quad = (quad >> 4 * part) & 0x0f0f0f0f;
            QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
              const I four = RepeatQuad(codes + r * p.depth + i + 4 * part);
              sums[r][v] = Add(sums[r][v], As<I>(quad), four);
            }
          }
        }
        weights += kQuadBytes;
      }
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        const F scale = Whole<F>(p.scale + at + v * kWidth);
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          I sum = sums[r][v];
          if constexpr (kInShorts) sum = Isa::AddPairs(start(r, v), sum, Isa::Repeat(0x10001));
          totals[r][v] = Fma(Isa::ToFloats(sum), scale * F(runs[r * run_count].step), totals[r][v]);
        }
      }
    }
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
        StoreWhole(y + r * kPanel + v * kWidth, totals[r][v]);
      }
    }
  }
};

template <size_t kBits>
void MultiplyBlocks(const BlockProduct& product, const Epilogue& epilogue) {
  constexpr size_t kShort = kLongestRun / 2;
  const bool is_short = size_t{1} << product.block_bits == kShort;
  (product.zero
       ? (is_short ? BlockMicrokernel<kBits, kShort, true>::Multiply
                   : BlockMicrokernel<kBits, kLongestRun, true>::Multiply)
       : (is_short ? BlockMicrokernel<kBits, kShort, false>::Multiply
                   : BlockMicrokernel<kBits, kLongestRun, false>::Multiply))(product, epilogue);
}

}  // namespace
}  // namespace qonnx::cpu
