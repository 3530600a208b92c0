// Pact(x, low, step, scale, offset) gives float levels; PactCodes(x, low, step) gives uint8 codes.
// The parameters hold one value each, or one for each channel along `axis`.
#include <cmath>

#include "cpu/kernels.h"
#include "ops/op.h"

namespace qonnx {
namespace {

template <typename Output, cpu::PactLoop<Output>* cpu::Kernels::* kLoop>
class Pact {
  static constexpr bool kGivesLevels = std::is_same_v<Output, float>;

 public:
  explicit Pact(const Attributes& attributes)
      : loop_(cpu::SelectKernels().*kLoop),
        axis_(attributes.Int("axis")),
        half_(attributes.Float("half")),
        top_(attributes.Float("top")),
        zero_(kGivesLevels ? attributes.Float("zero") : 0.0f) {
    Require(top_ >= 0 && top_ <= (kGivesLevels ? 65535 : 255) && top_ == std::floor(top_),
            "top must be a whole number from 0 to 65535, or to 255 for codes");
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    const auto low = context.Input<float>(1);
    const size_t channels = low.size;
    const auto parameter = [&](size_t index) {
      const auto tensor = context.Input<float>(index);
      Require(tensor.size == channels, "the parameters must all have the same size");
      return tensor.data;
    };
    const float* step = parameter(2);
    const float* scale = kGivesLevels ? parameter(3) : step;
    const float* offset = kGivesLevels ? parameter(4) : low.data;
    const size_t plane = channels == 1 ? x.size : PlaneSize(x.shape, channels);
    // With the channels last, a run crosses them; otherwise it stays within one.
    const bool across = channels > 1 && plane == 1;
    const size_t run = across ? channels : plane;

    Output* y = context.Output<Output>(x.shape);
    context.ForBlocks<float>(x.size, [&](size_t begin, size_t end) noexcept {
      while (begin < end) {
        const size_t count = std::min(end - begin, run - begin % run);
        const size_t c = begin / plane % channels;
        loop_(x.data + begin, y + begin, count,
              {low.data + c, step + c, scale + c, offset + c, across, half_, top_, zero_});
        begin += count;
      }
    });
  }

 private:
  // How many consecutive elements share a channel.
  size_t PlaneSize(const std::vector<int64_t>& shape, size_t channels) const {
    const auto rank = static_cast<int64_t>(shape.size());
    Require(-rank <= axis_ && axis_ < rank, "axis is out of range for the input");
    const int64_t axis = axis_ < 0 ? axis_ + rank : axis_;
    Require(static_cast<size_t>(shape[axis]) == channels,
            "the parameters must hold one value, or one for each channel");
    size_t size = 1;
    for (int64_t i = axis + 1; i < rank; ++i) size *= static_cast<size_t>(shape[i]);
    return size;
  }

  cpu::PactLoop<Output>* loop_;
  int64_t axis_;
  float half_, top_, zero_;
};

}  // namespace

Ops PactOps() {
  using abi::kFloat;
  static const Op<Pact<float, &cpu::Kernels::pact>> levels(
      "Pact", {kFloat, kFloat, kFloat, kFloat, kFloat}, kFloat);
  static const Op<Pact<uint8_t, &cpu::Kernels::pact_codes>> codes(
      "PactCodes", {kFloat, kFloat, kFloat}, abi::kUint8);
  return {&levels, &codes};
}

}  // namespace qonnx
