#include "cpu/linear/grouped_microkernel.h"
#include "cpu/linear/integer_microkernel.h"

namespace qonnx::cpu {
namespace {

void PackWeights(const uint8_t* const* rows, uint8_t shift, uint8_t* quads) {
  for (size_t c = 0; c < kPanel; c += kWidth) {
    const Words low = As<Words>(Isa::Widen<0>(rows[0] + c)) | As<Words>(Isa::Widen<8>(rows[1] + c));
    const Words high =
        As<Words>(Isa::Widen<0>(rows[2] + c)) | As<Words>(Isa::Widen<8>(rows[3] + c));
    StoreWhole(quads + 4 * c, As<Bytes>(low | high << 16) + shift);
  }
}

template <size_t kBits>
void AddGrouped(LinearConfig& config) {
  config.by_floats[kBits / 8] = GroupedMicrokernel<kBits>::ByFloats;
  config.by_digits[kBits / 8] = GroupedMicrokernel<kBits>::ByDigits;
  config.one_row_in_order[kBits / 8] = GroupedMicrokernel<kBits>::OneRowInOrder;
  config.one_row_in_lanes[kBits / 8] = GroupedMicrokernel<kBits>::OneRowInLanes;
}

}  // namespace

template <>
LinearConfig ConfigFor<LinearConfig, kCompiledTarget>() {
  LinearConfig config{};
  config.panel = kPanel;
  config.pack_weights = PackWeights;
  config.tile_rows = kTileRows;
  config.tile_bytes = Tile::Size;
  config.pack_tile = Tile::Pack;
  config.integers = MultiplyIntegers;
  AddGrouped<4>(config);
  AddGrouped<8>(config);
  config.most_digit_rows = Isa::kHasQuads && !Isa::kQuadsSaturate ? 8 : 1;
  config.to_fixed_point = ToFixedPoint;
  return config;
}

}  // namespace qonnx::cpu
