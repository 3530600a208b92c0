#include "cpu/formula/config.h"
#include "cpu/isa/gelu.h"

namespace qonnx::cpu {
namespace {

template <typename Function>
QONNX_INLINE void Map(const FormulaStep& step, const FormulaChunk& chunk, Function function) {
  const float* const x = chunk.floats[step.a];
  float* const y = chunk.floats[step.target];
  for (size_t i = 0, size = chunk.size; i < size; i += kWidth) {
    StoreWhole(y + i, function(Whole<F>(x + i)));
  }
}

template <typename Function>
QONNX_INLINE void Combine(FormulaStep step, const FormulaChunk& chunk, Function function) {
  const F number(step.p);
  if (step.b == FormulaStep::kNumber) {
    return Map(step, chunk, [&](F a) QONNX_LAMBDA { return function(a, number); });
  }
  if (step.a == FormulaStep::kNumber) {
    step.a = step.b;
    return Map(step, chunk, [&](F b) QONNX_LAMBDA { return function(number, b); });
  }
  const float *const a = chunk.floats[step.a], *const b = chunk.floats[step.b];
  float* const y = chunk.floats[step.target];
  for (size_t i = 0, size = chunk.size; i < size; i += kWidth) {
    StoreWhole(y + i, function(Whole<F>(a + i), Whole<F>(b + i)));
  }
}

void Dequantize(const uint8_t* codes, size_t size, F zero, F scale, float* y) {
  for (size_t i = 0; i < size; i += kWidth) {
    StoreWhole(y + i, (Isa::ToFloats(Isa::Widen<0>(codes + i)) - zero) * scale);
  }
}

QONNX_INLINE F Sigmoid(F x) {
  constexpr float kLog2E = 1.44269504f;
  const F power = Min(F(127.0f), Max(F(-127.0f), x * F(-kLog2E)));
  return F(1.0f) / (F(1.0f) + Exp2(power));
}

void RunStep(const FormulaStep& step, const FormulaChunk& chunk) {
  typedef float Lanes __attribute__((vector_size(sizeof(F))));
  const F p(step.p), q(step.q);
  const auto map = [&](auto function) QONNX_LAMBDA { Map(step, chunk, function); };
  const auto combine = [&](auto function) QONNX_LAMBDA { Combine(step, chunk, function); };
  switch (step.kind) {
    case FormulaStep::kDequantize:
      return Dequantize(chunk.codes[step.a], chunk.size, p, q, chunk.floats[step.target]);
    case FormulaStep::kAdd:
      return combine([](F a, F b) { return a + b; });
    case FormulaStep::kSub:
      return combine([](F a, F b) { return a - b; });
    case FormulaStep::kMul:
      return combine([](F a, F b) { return a * b; });
    case FormulaStep::kDiv:
      return combine([](F a, F b) { return a / b; });
    case FormulaStep::kMax:
      return combine([](F a, F b) { return Max(b, a); });
    case FormulaStep::kMin:
      return combine([](F a, F b) { return Min(b, a); });
    case FormulaStep::kRound:
      return map([&](F x) { return Isa::ToFloats(Isa::Round(Min(Max(x, p), q))); });
    case FormulaStep::kLeakyRelu:
      return map([&](F x) { return As<F>(As<Lanes>(x) >= 0 ? As<Lanes>(x) : As<Lanes>(x * p)); });
    case FormulaStep::kHardSigmoid:
      return map([](F x) { return HardSigmoid(x); });
    case FormulaStep::kHardSwish:
      return map([](F x) { return HardSwish(x); });
    case FormulaStep::kRamp:
      return map([&](F x) { return Min(F(1.0f), Max(F(0.0f), x * p + q)); });
    case FormulaStep::kSigmoid:
      return map([&](F x) { return Sigmoid(x * p); });
    default:
      float tail[9];
      std::memcpy(tail, kGeluTails[step.kind == FormulaStep::kTanhGelu], sizeof tail);
      return map([&](F x) { return Gelu(x, tail); });
  }
}

void RunSteps(const FormulaStep* steps, size_t count, const FormulaChunk& chunk) {
  for (size_t i = 0; i < count; ++i) RunStep(steps[i], chunk);
}

void QuantizeFloats(const float* x, size_t count, float step, int32_t zero, uint8_t* y) {
  const F low(static_cast<float>(-zero)), high(static_cast<float>(UINT8_MAX - zero));
  const auto code = [&](size_t i, size_t lanes = kWidth) QONNX_LAMBDA {
    return Isa::Round(Min(Max(Isa::Load(x + i, lanes) / F(step), low), high));
  };
  size_t i = 0;
  for (const I zeros = Isa::Repeat(PackPair(zero, zero)); i + sizeof(I) <= count; i += sizeof(I)) {
    const I a = code(i), b = code(i + kWidth), c = code(i + 2 * kWidth), d = code(i + 3 * kWidth);
    StoreWhole(y + i, Isa::PackInOrder(a, b, c, d, zeros));
  }
  for (; i < count; i += kWidth) {
    const size_t lanes = Least(kWidth, count - i);
    Isa::StoreCodes(y + i, code(i, lanes), Isa::Repeat(zero), lanes);
  }
}

Extremes FindExtremes(const float* x, size_t count) {
  F least[2] = {F(0.0f), F(0.0f)}, most[2] = {F(0.0f), F(0.0f)};
  const auto note = [&](size_t half, F value) QONNX_LAMBDA {
    least[half] = Min(value, least[half]), most[half] = Max(value, most[half]);
  };
  size_t at = 0;
  for (; at + 2 * kWidth <= count; at += 2 * kWidth) {
    note(0, Whole<F>(x + at)), note(1, Whole<F>(x + at + kWidth));
  }
  ForVectors(count - at,
             [&](size_t i, size_t lanes) QONNX_LAMBDA { note(0, Isa::Load(x + at + i, lanes)); });
  return {-LargestLane(F(0.0f) - Min(least[0], least[1])), LargestLane(Max(most[0], most[1]))};
}

// A few rows at a time are summed apart, which keeps the error of a long sum small.
void AddColumns(const float* x, size_t rows, size_t width, const float* pivots, float* sums,
                float* squares) {
  constexpr size_t kRows = 16;
  for (size_t first = 0; first < rows; first += kRows) {
    const size_t end = Least(rows, first + kRows) * width;
    ForVectors(width, [&](size_t c, size_t count) QONNX_LAMBDA {
      const F pivot = pivots ? Isa::Load(pivots + c, count) : F(0.0f);
      F sum(0.0f), square(0.0f);
      for (size_t at = first * width; at < end; at += width) {
        const F value = Isa::Load(x + at + c, count) - pivot;
        sum = sum + value, square = square + value * value;
      }
      if (sums) Isa::Store(sums + c, Isa::Load(sums + c, count) + sum, count);
      if (squares) Isa::Store(squares + c, Isa::Load(squares + c, count) + square, count);
    });
  }
}

}  // namespace

template <>
FormulaConfig ConfigFor<FormulaConfig, kCompiledTarget>() {
  return {RunSteps, QuantizeFloats, FindExtremes, AddColumns};
}

}  // namespace qonnx::cpu
