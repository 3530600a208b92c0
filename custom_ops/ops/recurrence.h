// The steps of an LSTM or a GRU whose recurrent weights are int8, as ONNX orders their gates.
//
//   Recurrence(from_x, weights, scale, x_bias, h_bias, [h], [c]) -> y, [last h], [last c]
//
// from_x is [length, batch, directions * gates * width], the weights are [directions, width,
// gates * width], and the next three have a value for each channel of from_x. A GRU resets after
// its product. The state is multiplied as three digits of 7 bits, which no CPU saturates on, and so
// keeps 21 bits. The weights of a step then fill a quarter of the cache that floats would.
#pragma once

#include <cmath>

#include "cpu/device.h"
#include "cpu/formula/config.h"
#include "cpu/gemm/packed_weights.h"
#include "ops/row_quantizer.h"

namespace qonnx {

class Recurrence {
  using Step = cpu::FormulaStep;
  // The places of a cell's floats. Each of the first two stands for one for each gate.
  enum Place { kFromX = 0, kFromH = 4, kH = 8, kC, kPlaces };
  static constexpr size_t kDigits = 3, kDigitBits = 7;

 public:
  using Device = cpu::Device;

  explicit Recurrence(const Attributes& attributes)
      : gates_(attributes.Int("gates", 3, 4)),
        shape_(ShapeOf(attributes.Constant<int8_t>(1), gates_)),
        directions_(shape_[0]),
        width_(shape_[1]),
        channels_(shape_[2]),
        is_reversed_(attributes.Flag("reverse")),
        panels_({shape_[2]}, gemm_),
        scale_(ConstantOfSize<float>(attributes, 2, directions_ * channels_)),
        x_bias_(ConstantOfSize<float>(attributes, 3, directions_ * channels_)),
        h_bias_(ConstantOfSize<float>(attributes, 4, directions_ * channels_)),
        cell_(gates_ == 4 ? LstmCell() : GruCell()),
        middle_sums_(directions_ * channels_) {
    const int8_t* weights = attributes.Constant<int8_t>(1).data;
    for (size_t direction = 0; direction < directions_; ++direction) {
      weights_.emplace_back(gemm_, panels_, reinterpret_cast<const uint8_t*>(weights), width_,
                            channels_);
      int32_t* const sums = &middle_sums_[direction * channels_];
      for (size_t row = 0; row < width_; ++row, weights += channels_) {
        for (size_t c = 0; c < channels_; ++c) sums[c] += weights[c] * (1 << (kDigitBits - 1));
      }
    }
  }

  void Compute(const Context& context) const {
    const auto x = context.Input<float>(0);
    Require(x.shape.size() == 3 && size_t(x.shape[2]) == directions_ * channels_,
            "from_x does not match the weights");
    const Shape state{shape_[0], x.shape[1], shape_[1]};
    Job job{x.data, size_t(x.shape[0]), size_t(x.shape[1]), {}, {}, {}};
    job.y = context.Output<float>({x.shape[0], state[0], state[1], state[2]});
    for (size_t i = 0; i < 2; ++i) {
      const auto given = context.OptionalInput<float>(5 + i);
      Require(!given || given->shape == state, "a state does not match the weights and the batch");
      job.first[i] = given ? given->data : nullptr,
      job.last[i] = context.Output<float>(state, 1 + i);
    }
    constexpr size_t kSequences = 4;
    const size_t blocks = cpu::DivideUp(job.batch, kSequences);
    context.ForEach(directions_ * blocks, [&](size_t task) {
      const size_t first = task % blocks * kSequences;
      Run(job, task / blocks, first, std::min(kSequences, job.batch - first));
    });
  }

 private:
  struct Job {
    const float* x;
    size_t length, batch;
    float* y;
    // Of h and of c. Any may be null.
    const float* first[2];
    float* last[2];
  };

  static Shape ShapeOf(const Tensor<int8_t>& weights, size_t gates) {
    constexpr int64_t kWidest = 1 << 16;
    const Shape& shape = weights.shape;
    Require(shape.size() == 3 && weights.size && shape[0] <= 2 && shape[1] <= kWidest &&
                shape[2] == int64_t(gates) * shape[1],
            "the weights must be [directions, width, gates * width]");
    return shape;
  }

  static void AddTanh(std::vector<Step>& steps, int target, int x) {
    steps.insert(steps.end(), {{Step::kSigmoid, target, x, Step::kNumber, 2, 0},
                               {Step::kMul, target, target, Step::kNumber, 2, 0},
                               {Step::kSub, target, target, Step::kNumber, 1, 0}});
  }

  // It leaves each of those gates in the place of its part of from_x.
  static std::vector<Step> SigmoidGates(int count) {
    std::vector<Step> steps;
    for (int gate = kFromX; gate < count; ++gate) {
      steps.push_back({Step::kAdd, gate, gate, kFromH + gate, 0, 0});
      steps.push_back({Step::kSigmoid, gate, gate, Step::kNumber, 1, 0});
    }
    return steps;
  }

  static std::vector<Step> LstmCell() {
    enum { kAdmit, kEmit, kForget, kNew };
    std::vector<Step> steps = SigmoidGates(kNew);
    steps.push_back({Step::kAdd, kNew, kNew, kFromH + kNew, 0, 0});
    AddTanh(steps, kNew, kNew);
    steps.insert(steps.end(), {{Step::kMul, kNew, kNew, kAdmit, 0, 0},
                               {Step::kMul, kC, kC, kForget, 0, 0},
                               {Step::kAdd, kC, kC, kNew, 0, 0}});
    AddTanh(steps, kH, kC);
    steps.push_back({Step::kMul, kH, kH, kEmit, 0, 0});
    return steps;
  }

  static std::vector<Step> GruCell() {
    enum { kKeep, kReset, kNew };
    std::vector<Step> steps = SigmoidGates(kNew);
    steps.insert(steps.end(), {{Step::kMul, kReset, kReset, kFromH + kNew, 0, 0},
                               {Step::kAdd, kNew, kNew, kReset, 0, 0}});
    AddTanh(steps, kNew, kNew);
    steps.insert(steps.end(), {{Step::kSub, kH, kH, kNew, 0, 0},
                               {Step::kMul, kH, kH, kKeep, 0, 0},
                               {Step::kAdd, kH, kH, kNew, 0, 0}});
    return steps;
  }

  // Returns the real value of the lowest digit, which is NaN unless all of `h` is finite.
  float ToDigits(const float* h, uint8_t* digits, size_t stride) const {
    constexpr int32_t kMiddle = 1 << (kDigits * kDigitBits - 1), kMask = (1 << kDigitBits) - 1;
    const auto [least, most] = formula_.extremes(h, width_);
    const float unit = std::max({-least, most, 0x1p-100f}) / (kMiddle - 1), factor = 1 / unit;
    int32_t is_nan = 0;
    for (size_t i = 0, width = width_; i < width; ++i) {
      // Beside 1.5 * 2^23, a float's last bits are a whole number.
      const auto fixed = BitCast<uint32_t>(h[i] * factor + (0x1.8p23f + kMiddle));
      for (size_t d = 0; d < kDigits; ++d) digits[d * stride + i] = fixed >> d * kDigitBits & kMask;
      is_nan |= h[i] - h[i] != 0;
    }
    return is_nan ? NAN : unit;
  }

  void Multiply(size_t direction, const uint8_t* digits, size_t rows, int32_t* sums) const {
    static constexpr int32_t kNoBias[64] = {};
    const size_t run = weights_[direction].run_bytes();
    cpu::GemmBlock block{{digits, rows, run, rows, 0, 1, 0, 1, 0, run}, nullptr, 0, {}};
    block.results.bias = kNoBias, block.results.stride = panels_.vectors() * gemm_.lanes;
    block.results.channels = gemm_.panel_vectors * gemm_.lanes;
    for (const cpu::Panel& panel : panels_) {
      block.weights = weights_[direction].From(panel);
      block.results.sums = sums + panel.first_channel;
      gemm_.multiply[cpu::kQuads](block);
    }
  }

  void Run(const Job& job, size_t direction, size_t first, size_t count) const {
    const size_t padded = cpu::DivideUp(width_, cpu::kWholeVectors) * cpu::kWholeVectors;
    const size_t run = weights_[direction].run_bytes(), stride = panels_.vectors() * gemm_.lanes;
    std::vector<float> floats(count * kPlaces * padded), units(count);
    std::vector<uint8_t> digits(count * kDigits * run);
    std::vector<int32_t> sums(count * kDigits * stride);
    const auto place = [&](size_t i, size_t own) { return &floats[(i * kPlaces + own) * padded]; };
    const size_t state = (direction * job.batch + first) * width_;
    for (size_t i = 0; i < 2 * count; ++i) {
      if (const float* from = job.first[i % 2]) {
        std::copy_n(from + state + i / 2 * width_, width_, place(i / 2, kH + i % 2));
      }
    }
    for (size_t step = 0; step < job.length; ++step) {
      const size_t time = direction || is_reversed_ ? job.length - 1 - step : step;
      for (size_t i = 0; i < count; ++i)
        units[i] = ToDigits(place(i, kH), &digits[i * kDigits * run], run);
      Multiply(direction, digits.data(), count * kDigits, sums.data());
      for (size_t i = 0; i < count; ++i) {
        float* cell[kPlaces];
        for (size_t own = 0; own < kPlaces; ++own) cell[own] = place(i, own);
        const size_t row = (time * job.batch + first + i) * directions_ + direction;
        Load(direction, job.x + row * channels_, &sums[i * kDigits * stride], stride, units[i],
             cell);
        formula_.run(cell_.data(), cell_.size(), {cell, nullptr, width_});
        std::copy_n(cell[kH], width_,
                    job.y + time * directions_ * job.batch * width_ + state + i * width_);
      }
    }
    for (size_t i = 0; i < 2 * count; ++i) {
      if (float* to = job.last[i % 2]) {
        std::copy_n(place(i / 2, kH + i % 2), width_, to + state + i / 2 * width_);
      }
    }
  }

  // Both terms of each gate.
  void Load(size_t direction, const float* x, const int32_t* sums, size_t stride, float unit,
            float* const* cell) const {
    constexpr float kBase = 1 << kDigitBits;
    for (size_t gate = 0; gate < gates_; ++gate, x += width_, sums += width_) {
      const size_t at = direction * channels_ + gate * width_, width = width_;
      const int32_t* const middle = &middle_sums_[at];
      const float *const scale = scale_ + at, *const x_bias = x_bias_ + at,
                         *const h_bias = h_bias_ + at;
      float* __restrict from_x = cell[kFromX + gate], * __restrict from_h = cell[kFromH + gate];
      for (size_t i = 0; i < width; ++i) from_x[i] = x[i] + x_bias[i];
      for (size_t i = 0; i < width; ++i) {
        const float upper =
            float(sums[2 * stride + i] - middle[i]) * kBase + float(sums[stride + i]);
        from_h[i] = (upper * kBase + float(sums[i])) * (scale[i] * unit) + h_bias[i];
      }
    }
  }

  const cpu::GemmConfig gemm_ = cpu::SelectConfig<cpu::GemmConfig>();
  const cpu::FormulaConfig formula_ = cpu::SelectConfig<cpu::FormulaConfig>();
  size_t gates_;
  Shape shape_;
  size_t directions_, width_, channels_;
  bool is_reversed_;
  cpu::Panels panels_;
  const float *scale_, *x_bias_, *h_bias_;
  std::vector<Step> cell_;
  // For each channel, its product with a top digit that stands for 0.
  std::vector<int32_t> middle_sums_;
  std::vector<cpu::PackedWeights> weights_;
};

}  // namespace qonnx
