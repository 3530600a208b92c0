// Products and sums of uint8 codes, with broadcasting and a table on the result:
//
//   IntegerMul(a, b, table)                the squeeze-and-excite gate
//   IntegerAdd(a, b, table)
//   IntegerMulAdd(a, b, c, table)          a * b + c, as in AdaIN
//   IntegerAddMul(a, b, c, gate, table)    (a + b) * gate[c], as in SPAN
//
// The attributes of each step are `mul_` or `add_`, then `a_`, `b_` or `y_`, then `scale` or
// `zero`.
#pragma once

#include <cmath>

#include "ops/broadcast.h"
#include "ops/table.h"

namespace qonnx {

struct CodeGrid {
  float scale, zero;

  CodeGrid(const Attributes& attributes, const std::string& prefix)
      : scale(attributes.Float(prefix + "scale")),
        zero(static_cast<float>(attributes.Int(prefix + "zero", 0, 255))) {}
};

// Rounding passes through int32.
inline void RequireFits(float largest) {
  Require(std::fabs(largest) < 0x1p29f, "the scales must be finite, and not too far apart");
}

// The `mul_` attributes.
inline Product ReadProduct(const Attributes& attributes) {
  const CodeGrid a(attributes, "mul_a_"), b(attributes, "mul_b_"), y(attributes, "mul_y_");
  const Product product{a.zero, b.zero, a.scale * b.scale / y.scale, y.zero};
  RequireFits(product.scale * 255 * 255);
  return product;
}

// The `add_` attributes, for either order of the terms.
class Sums {
 public:
  Sums() = default;
  explicit Sums(const Attributes& attributes) {
    const CodeGrid a(attributes, "add_a_"), b(attributes, "add_b_"), y(attributes, "add_y_");
    sum_ = SumOf(a, b, y), swapped_ = SumOf(b, a, y);
  }

  Sum Ordered(bool is_swapped) const { return is_swapped ? swapped_ : sum_; }

  // onnxruntime exchanges the terms of a sum if the first is constant along the innermost axis
  // that it runs over. That can move a tie, so we follow it.
  static bool Swaps(const Shape& a, const Shape& b) {
    const size_t shared = std::min(a.size(), b.size());
    size_t axis = 0;
    while (axis + 1 < shared && ExtentOf(a, axis) == 1 && ExtentOf(b, axis) == 1) ++axis;
    return ExtentOf(a, axis) == 1;
  }

 private:
  static Sum SumOf(const CodeGrid& a, const CodeGrid& b, const CodeGrid& y) {
    const float a_ratio = a.scale / y.scale, b_ratio = b.scale / y.scale;
    RequireFits((std::fabs(a_ratio) + std::fabs(b_ratio)) * 255);
    return {a_ratio, b_ratio, y.zero - Fma(a_ratio, a.zero, b_ratio * b.zero)};
  }

  Sum sum_{}, swapped_{};
};

template <typename OnDevice, Form kForm>
class CodeArithmetic {
  static constexpr bool kHasThree = kForm == Form::kMulAdd || kForm == Form::kAddMul;

 public:
  using Device = OnDevice;

  explicit CodeArithmetic(const Attributes& attributes) {
    if (kForm != Form::kAdd) product_ = ReadProduct(attributes);
    if (kForm != Form::kMul) sums_ = Sums(attributes);
    is_product_second_ = kForm == Form::kMulAdd && attributes.Int("product_second", 0, 1);
  }

  void Compute(const Context& context) const {
    const auto a = context.Input<uint8_t>(0), b = context.Input<uint8_t>(1);
    const auto c = kHasThree ? context.Input<uint8_t>(2) : b;
    const Shape first = BroadcastShape(a.shape, b.shape), shape = BroadcastShape(first, c.shape);
    ArithmeticJob job{};
    size_t next = kHasThree ? 3 : 2;
    if (kForm == Form::kAddMul) job.gate = Entries(context.Input<uint8_t>(next++));
    job.table = Entries(context.Input<uint8_t>(next));
    job.y = context.Output<uint8_t>(shape);
    job.size = 1;
    for (const int64_t extent : shape) job.size *= static_cast<size_t>(extent);
    if (job.size == 0) return;

    job.form = kForm;
    job.operands[0] = a.data, job.operands[1] = b.data, job.operands[2] = c.data;
    job.broadcast = PlanBroadcast(shape, {&a.shape, &b.shape, &c.shape});
    const bool swaps = kForm != Form::kMulAdd ? Sums::Swaps(a.shape, b.shape)
                       : is_product_second_   ? Sums::Swaps(c.shape, first)
                                              : Sums::Swaps(first, c.shape);
    job.product = product_;
    job.sum = sums_.Ordered(swaps);
    job.is_swapped = swaps != is_product_second_;
    device_.Run(context, job);
  }

 private:
  Device device_;
  Product product_{};
  Sums sums_;
  bool is_product_second_;
};

}  // namespace qonnx
