// Table(x, table): any function from 8-bit codes to 8-bit codes. A code's byte is its index.
#include "cpu/kernels.h"
#include "ops/op.h"

namespace qonnx {
namespace {

class Table {
 public:
  explicit Table(const Attributes&) : loop_(cpu::SelectKernels().table) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    const auto table = context.Input<uint8_t>(1);
    Require(table.size == 256, "the table must have 256 entries");
    uint8_t* y = context.Output<uint8_t>(x.shape);
    context.ForBlocks<uint8_t>(x.size, [&](size_t begin, size_t end) noexcept {
      loop_(x.data + begin, y + begin, end - begin, table.data);
    });
  }

 private:
  cpu::TableLoop* loop_;
};

}  // namespace

Ops TableOps() {
  using abi::kInt8, abi::kUint8;
  static const Op<Table> ops[] = {
      {"Table", {kUint8, kUint8}, kUint8},
      {"Table", {kUint8, kInt8}, kInt8},
      {"Table", {kInt8, kUint8}, kUint8},
      {"Table", {kInt8, kInt8}, kInt8},
  };
  return {&ops[0], &ops[1], &ops[2], &ops[3]};
}

}  // namespace qonnx
