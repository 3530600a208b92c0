#include "cpu/linear/block_microkernel.h"
#include "cpu/linear/grouped_microkernel.h"
#include "cpu/linear/integer_microkernel.h"

namespace qonnx::cpu {
namespace {

template <size_t kBits>
void AddGrouped(LinearConfig& config) {
  config.by_floats[kBits / 8] = GroupedMicrokernel<kBits>::ByFloats;
  config.by_digits[kBits / 8] = GroupedMicrokernel<kBits>::ByDigits;
  config.one_row_in_order[kBits / 8] = GroupedMicrokernel<kBits>::OneRowInOrder;
  config.one_row_in_lanes[kBits / 8] = GroupedMicrokernel<kBits>::OneRowInLanes;
  config.by_blocks[kBits / 8] = MultiplyBlocks<kBits>;
}

}  // namespace

template <>
LinearConfig ConfigFor<LinearConfig, kCompiledTarget>() {
  LinearConfig config{};
  config.integers = MultiplyIntegers;
  AddGrouped<4>(config);
  AddGrouped<8>(config);
  config.most_digit_rows = Isa::kHasQuads && !Isa::kQuadsSaturate ? 8 : 1;
  config.to_fixed_point = ToFixedPoint;
  config.round_in_blocks = RoundInBlocks;
  config.gate = Gate;
  return config;
}

}  // namespace qonnx::cpu
