// HardSigmoid and HardSwish on floats. On 8-bit codes both are a Table.
#include "cpu/kernels.h"
#include "ops/op.h"

namespace qonnx {
namespace {

template <cpu::FloatLoop* cpu::Kernels::* kLoop>
class Activation {
 public:
  explicit Activation(const Attributes&) : loop_(cpu::SelectKernels().*kLoop) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    float* y = context.Output<float>(x.shape);
    context.ForBlocks<float>(x.size, [&](size_t begin, size_t end) noexcept {
      loop_(x.data + begin, y + begin, end - begin);
    });
  }

 private:
  cpu::FloatLoop* loop_;
};

}  // namespace

Ops HardActivationOps() {
  using abi::kFloat;
  static const Op<Activation<&cpu::Kernels::hard_sigmoid>> sigmoid("HardSigmoid", {kFloat}, kFloat);
  static const Op<Activation<&cpu::Kernels::hard_swish>> swish("HardSwish", {kFloat}, kFloat);
  return {&sigmoid, &swish};
}

}  // namespace qonnx
