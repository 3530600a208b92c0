// Pointwise steps on tensors that broadcast, with nothing written in between.
//
//   Formula(numbers, codes..., floats...) gives floats, and may give their codes as a second
//   output. FormulaToCodes gives the codes alone, on the grid of `step` and `zero`.
//
// `steps` has the kind, the target and the two operands of each cpu::FormulaStep, and `numbers` its
// p and q. The operands after the kTargets targets are the float inputs. The last step's is the
// result.
#pragma once

#include <array>
#include <bitset>
#include <cmath>
#include <functional>
#include <numeric>

#include "cpu/device.h"
#include "cpu/scratch.h"
#include "ops/spread_operand.h"

namespace qonnx {

constexpr size_t kFormulaCodes = 8, kFormulaFloats = 16;

template <bool kGivesFloats>
class Formula {
  using Step = cpu::FormulaStep;
  static constexpr size_t kTargets = 16, kPlaces = kTargets + kFormulaFloats;

 public:
  using Device = cpu::Device;

  explicit Formula(const Attributes& attributes)
      : step_(attributes.Float("step")),
        zero_(static_cast<int32_t>(attributes.Int("zero", 0, UINT8_MAX))) {
    const auto fields = attributes.Ints("steps", Step::kNumber, kPlaces - 1);
    const auto numbers = attributes.Constant<float>(0);
    Require(fields.size() == 2 * numbers.size && fields.size() % 4 == 0 && numbers.size,
            "each step must have four fields and two numbers");
    std::bitset<kTargets> is_written;
    for (size_t i = 0; i < fields.size(); i += 4) {
      Require(fields[i] >= 0 && fields[i] < Step::kKinds && size_t(fields[i + 1]) < kTargets,
              "a step has an unknown kind or target");
      const auto [target, a, b] =
          std::array{int(fields[i + 1]), int(fields[i + 2]), int(fields[i + 3])};
      const Step step{Step::Kind(fields[i]),  target, a, b, numbers.data[i / 2],
                      numbers.data[i / 2 + 1]};
      NoteOperands(steps_.emplace_back(step), is_written);
      is_written[target] = true;
    }
  }

  void Compute(const Context& context) const {
    std::vector<Tensor<uint8_t>> given_codes;
    std::vector<Tensor<float>> given_floats;
    Shape shape;
    for (size_t i = 0; i < codes_; ++i) {
      shape = BroadcastShape(shape, given_codes.emplace_back(context.Input<uint8_t>(1 + i)).shape);
    }
    for (size_t i = 1 + kFormulaCodes; i < 1 + kFormulaCodes + floats_; ++i) {
      shape = BroadcastShape(shape, given_floats.emplace_back(context.Input<float>(i)).shape);
    }
    float* const y = kGivesFloats ? context.Output<float>(shape) : nullptr;
    uint8_t* const y_codes = context.Output<uint8_t>(shape, kGivesFloats);
    const size_t size = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
    if (size == 0) return;
    Operands operands;
    for (const auto& x : given_codes) operands.codes.emplace_back(x, shape, size);
    for (const auto& x : given_floats) operands.floats.emplace_back(x, shape, size);
    context.ForBlocks(size, 32 * cpu::kFormulaChunk,
                      [&](size_t begin, size_t end) { Run(operands, begin, end, y, y_codes); });
  }

 private:
  struct Operands {
    std::vector<SpreadOperand<uint8_t>> codes;
    std::vector<SpreadOperand<float>> floats;
  };

  void NoteOperands(const Step& step, const std::bitset<kTargets>& is_written) {
    constexpr const char* kUnknown = "a step reads an operand that does not exist";
    if (step.kind == Step::kDequantize) {
      Require(size_t(step.a) < kFormulaCodes, kUnknown);
      codes_ = std::max<size_t>(codes_, step.a + 1);
      return;
    }
    const bool takes_two = step.kind < Step::kRound;
    Require(step.a != Step::kNumber || (takes_two && step.b != Step::kNumber), kUnknown);
    Require(step.kind != Step::kRound ||
                (std::abs(step.p) <= UINT16_MAX && std::abs(step.q) <= UINT16_MAX),
            "a step rounds to too many values");
    for (const int place : {step.a, takes_two ? step.b : Step::kNumber}) {
      if (place == Step::kNumber) continue;
      Require(size_t(place) >= kTargets || is_written[place], kUnknown);
      if (size_t(place) >= kTargets) floats_ = std::max(floats_, place + 1 - kTargets);
    }
  }

  void Run(const Operands& operands, size_t begin, size_t end, float* y, uint8_t* y_codes) const {
    constexpr size_t kChunk = cpu::kFormulaChunk;
    float* const room = cpu::Scratch<float>(cpu::kSums, {kPlaces + kFormulaCodes, kChunk});
    float* floats[kPlaces];
    const uint8_t* codes[kFormulaCodes];
    for (size_t i = 0; i < kTargets; ++i) floats[i] = room + i * kChunk;
    const int result = steps_.back().target;
    for (size_t first = begin; first < end; first += kChunk) {
      const size_t count = std::min(kChunk, end - first);
      for (size_t i = 0; i < codes_; ++i) {
        auto* const own = reinterpret_cast<uint8_t*>(room + (kPlaces + i) * kChunk);
        codes[i] = operands.codes[i].At(first, count, own);
      }
      for (size_t i = kTargets; i < kTargets + floats_; ++i) {
        const float* x = operands.floats[i - kTargets].At(first, count, room + i * kChunk);
        floats[i] = const_cast<float*>(x);
      }
      const bool is_in_place = y && count % cpu::kWholeVectors == 0;
      floats[result] = is_in_place ? y + first : room + result * kChunk;
      config_.run(steps_.data(), steps_.size(), {floats, codes, count});
      if (y && !is_in_place) std::copy_n(floats[result], count, y + first);
      if (y_codes) config_.quantize(floats[result], count, step_, zero_, y_codes + first);
    }
  }

  const cpu::FormulaConfig config_ = cpu::SelectConfig<cpu::FormulaConfig>();
  std::vector<Step> steps_;
  // How many inputs of each type the steps read.
  size_t codes_ = 0, floats_ = 0;
  float step_;
  int32_t zero_;
};

}  // namespace qonnx
