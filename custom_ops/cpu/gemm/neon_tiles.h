// The GEMM's tiles for Arm's sdot and usmmla.
#pragma once

#include "cpu/gemm/microkernel.h"
#include "cpu/isa/neon_dots.h"

namespace qonnx::cpu {
namespace {

// Each row keeps a register for its codes.
template <>
constexpr size_t kTileSums<NeonDot, kQuads> = 20;

template <size_t kRows, size_t kVectors>
class Tile<NeonDot, kQuads, kRows, kVectors> {
 public:
  QONNX_INLINE explicit Tile(const GemmBlock& block) : run_bytes_(block.rows.run_bytes) {
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      const I bias = Isa::LoadInts(block.results.bias + v * kWidth);
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) sums_[r][v] = bias;
    }
  }

  QONNX_INLINE void AddRun(const uint8_t* const (&rows)[kRows], size_t at, WeightStream& weights) {
    const size_t end = at + run_bytes_, whole_end = end - run_bytes_ % sizeof(I);
    I codes[kRows];
    for (; at != whole_end; at += sizeof(I)) {
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        codes[r] = NeonDot::Flip(Whole<I>(rows[r] + at));
      }
      AddStep<0>(codes, weights), AddStep<1>(codes, weights);
      AddStep<2>(codes, weights), AddStep<3>(codes, weights);
    }
    for (; at != end; at += 4) {
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        codes[r] = NeonDot::Flip(As<I>(vdupq_n_f32(Whole<float>(rows[r] + at))));
      }
      AddStep<0>(codes, weights);
    }
    // MultiplyFlipped has taken the run's last step.
    weights.Advance(kVectors);
  }

  QONNX_INLINE const auto& Sums() const { return sums_; }

 private:
  template <int kLane>
  QONNX_INLINE void AddStep(const I (&codes)[kRows], WeightStream& weights) {
    I w[kVectors];
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      w[v] = Isa::LoadInts(weights.next + v * kWidth);
    }
    QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        sums_[r][v] = NeonDot::AddSigned<kLane>(sums_[r][v], w[v], codes[r]);
      }
    }
    weights.Advance(kVectors);
  }

  const size_t run_bytes_;
  I sums_[kRows][kVectors];
};

// Adds to the bias what flipping the codes takes from the sums.
void MultiplyFlipped(const GemmBlock& given) {
  const size_t vectors = (given.results.channels + kWidth - 1) / kWidth;
  const size_t runs = given.rows.runs_down * given.rows.runs_across;
  const size_t step = vectors * kWidth, run_size = (given.rows.run_bytes / 4 + 1) * step;
  int32_t bias[kPanel];
  for (size_t c = 0; c < step; c += kWidth) {
    I sums = Isa::LoadInts(given.results.bias + c);
    for (size_t run = 1; run <= runs; ++run) {
      sums += Isa::LoadInts(given.weights + run * run_size - step + c);
    }
    Isa::StoreInts(bias + c, sums);
  }
  GemmBlock block = given;
  block.results.bias = bias;
  Multiply<kQuads, NeonDot>(block);
}

// A vector of sums is two rows by two channels. An odd last row is its own partner.
template <size_t kRows, size_t kVectors>
class Tile<NeonI8mm, kQuads, kRows, kVectors> {
  static constexpr size_t kRowPairs = (kRows + 1) / 2;

 public:
  QONNX_INLINE explicit Tile(const GemmBlock& block) : run_bytes_(block.rows.run_bytes) {
    QONNX_UNROLLED for (size_t v = 0; v < 2 * kVectors; ++v) {
      const I bias = As<I>(vdupq_n_u64(Whole<uint64_t>(block.results.bias + 2 * v)));
      QONNX_UNROLLED for (size_t p = 0; p < kRowPairs; ++p) squares_[p][v] = bias;
    }
  }

  QONNX_INLINE void AddRun(const uint8_t* const (&rows)[kRows], size_t at, WeightStream& weights) {
    const size_t end = at + run_bytes_;
    do {
      I codes[kRowPairs];
      QONNX_UNROLLED for (size_t p = 0; p < kRowPairs; ++p) {
        const uint8_t* const second = rows[Least(2 * p + 1, kRows - 1)];
        codes[p] = As<I>(vcombine_u8(vld1_u8(rows[2 * p] + at), vld1_u8(second + at)));
      }
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        const I low = Isa::LoadInts(weights.next), high = Isa::LoadInts(weights.next + kWidth);
        QONNX_UNROLLED for (size_t p = 0; p < kRowPairs; ++p) {
          squares_[p][2 * v] = NeonI8mm::AddSquare(squares_[p][2 * v], codes[p], low);
          squares_[p][2 * v + 1] = NeonI8mm::AddSquare(squares_[p][2 * v + 1], codes[p], high);
        }
        weights.Advance(2);
      }
    } while ((at += 8) != end);
  }

  QONNX_INLINE const auto& Sums() {
    QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      QONNX_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
        const auto low = As<uint64x2_t>(squares_[r / 2][2 * v]);
        const auto high = As<uint64x2_t>(squares_[r / 2][2 * v + 1]);
        sums_[r][v] = As<I>(r % 2 ? vzip2q_u64(low, high) : vzip1q_u64(low, high));
      }
    }
    return sums_;
  }

 private:
  const size_t run_bytes_;
  I squares_[kRowPairs][2 * kVectors], sums_[kRows][kVectors];
};

void UseArmDots(GemmConfig& config) {
  // Pairs take four instructions, and their share of the loads.
  config.step_cost[kPairs] = 4.4f;
  const ArmDots dots = SelectInstructionSet().arm_dots;
  config.has_quads = dots != ArmDots::kNone;
  if (dots == ArmDots::kDot) {
    config.multiply[kQuads] = MultiplyFlipped;
    config.flips_codes = true, config.step_cost[kQuads] = 1.3f;
  } else if (dots == ArmDots::kI8mm) {
    config.multiply[kQuads] = Multiply<kQuads, NeonI8mm>;
    config.quads_together = 2, config.step_cost[kQuads] = 0.85f;
  }
}

}  // namespace
}  // namespace qonnx::cpu
