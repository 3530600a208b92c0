// Compares cuda/fragments.h with CUTLASS's own description of the same instructions, on the host.
#include <cstdio>
#include <cute/tensor.hpp>
// These need the one above.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "cuda/fragments.h"

namespace {

using namespace qonnx::cuda;

// CuTe maps (lane, value) to a column-major index in a matrix of `rows` rows.
template <typename Layout>
int Differences(Element (*ours)(int, int), int rows, int values) {
  int count = cute::size<0>(Layout{}) != kWarpLanes || cute::size<1>(Layout{}) != values;
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int value = 0; value < values; ++value) {
      const Element at = ours(lane, value);
      count += Layout{}(lane, value) != at.row + rows * at.column;
    }
  }
  return count;
}

template <typename Instruction>
int MmaDifferences(int halves) {
  using Traits = cute::MMA_Traits<Instruction>;
  return Differences<typename Traits::ALayout>(ElementOfA, 8 * halves, 4 * halves * halves) +
         Differences<typename Traits::BLayout>(ElementOfB, 8, 4 * halves) +
         Differences<typename Traits::CLayout>(ElementOfC, 8 * halves, 2 * halves);
}

// Both layouts map (lane, bit) to the same numbering of the bits that are moved.
int LoadDifferences() {
  using Traits = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  int count = 0;
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int value = 0; value < 16; ++value) {
      const Element from = ElementLoaded(lane, value);
      count +=
          Traits::DstLayout{}(lane, 8 * value) != Traits::SrcLayout{}(from.row, 8 * from.column);
    }
  }
  return count;
}

}  // namespace

int main() {
  const int large = MmaDifferences<cute::SM80_16x8x32_S32U8S8S32_TN>(2);
  const int small = MmaDifferences<cute::SM75_8x8x16_S32S8S8S32_TN>(1), load = LoadDifferences();
  std::printf("Elements placed otherwise than in CUTLASS: m16n8k32 %d, m8n8k16 %d, ldmatrix %d\n",
              large, small, load);
  return large + small + load != 0;
}
