// The stages of a chain that take one pixel at a time: before a convolution, or after one.
#include "cpu/conv/config.h"
#include "cpu/conv/stage.h"
#include "cpu/pointwise/lookup.h"
#include "cpu/scratch.h"

namespace qonnx::cpu {
namespace {

class PointwiseStage : public Stage {
 public:
  PointwiseStage(size_t channels, const uint8_t* result_table) {
    inputs = outputs = channels;
    const bool is_identity = !result_table || (OnlyClamps(result_table) && result_table[0] == 0 &&
                                               result_table[255] == 255);
    if (!is_identity) table = result_table;
  }

  Cuts CutsFor(const Geometry& geometry) const override {
    constexpr size_t kBandBytes = 4 << 10;
    return {DivideUp(kBandBytes, geometry.columns.output * outputs), 1, 1, outputs};
  }

 protected:
  const PointwiseKernels kernels_;
};

class Interleaver final : public PointwiseStage {
 public:
  Interleaver(size_t channels, const QuantizeJob* quantizer, const uint8_t* result_table)
      : PointwiseStage(channels, result_table), quantizer_(quantizer ? *quantizer : QuantizeJob{}) {
    takes_planes = true, input_size = quantizer ? sizeof(float) : 1;
  }

  void Run(const Band& band) const override {
    const size_t pixels = band.rows.size() * band.geometry.columns.input;
    const size_t plane = band.geometry.InputPixels();
    auto* y = static_cast<uint8_t*>(band.y);
    if (input_size == 1) return config_.interleave(band.x, plane, pixels, inputs, y);
    uint8_t* codes = Scratch(kPaddedRows, {inputs, pixels});
    for (size_t c = 0; c < inputs; ++c) {
      kernels_.quantize(reinterpret_cast<const float*>(band.x) + c * plane, codes + c * pixels,
                        pixels, quantizer_.scale, quantizer_.zero);
    }
    config_.interleave(codes, pixels, pixels, inputs, y);
  }

 private:
  const ConvConfig config_ = SelectConfig<ConvConfig>();
  const QuantizeJob quantizer_;
};

class Gate final : public PointwiseStage {
 public:
  Gate(size_t channels, const Product& product, const uint8_t* result_table)
      : PointwiseStage(channels, result_table), product_(product) {
    takes_gate = true;
  }

  void Run(const Band& band) const override {
    kernels_.multiply_channels(band.x, band.gate, static_cast<uint8_t*>(band.y),
                               band.rows.size() * band.geometry.columns.input, inputs, product_);
  }

 private:
  const Product product_;
};

class Steps final : public PointwiseStage {
 public:
  Steps(size_t channels, const FloatSteps& steps)
      : PointwiseStage(channels, steps.gives_words ? nullptr : steps.table), steps_(steps) {
    input_size = sizeof(float), outputs <<= steps.gives_words;
  }

  void Run(const Band& band) const override {
    config_.float_steps(steps_, reinterpret_cast<const float*>(band.x),
                        band.rows.size() * band.geometry.columns.input, inputs,
                        static_cast<uint8_t*>(band.y));
  }

 private:
  const ConvConfig config_ = SelectConfig<ConvConfig>();
  const FloatSteps steps_;
};

}  // namespace

std::unique_ptr<Stage> MakeFloatSteps(size_t channels, const FloatSteps& steps) {
  return std::make_unique<Steps>(channels, steps);
}

std::unique_ptr<Stage> MakeInterleaver(size_t channels, const QuantizeJob* quantizer,
                                       const uint8_t* table) {
  return std::make_unique<Interleaver>(channels, quantizer, table);
}

std::unique_ptr<Stage> MakeGate(size_t channels, const Product& product, const uint8_t* table) {
  return std::make_unique<Gate>(channels, product, table);
}

}  // namespace qonnx::cpu
