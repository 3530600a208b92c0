#include "cpu/conv/low_bit.h"

#include <bitset>
#include <limits>
#include <numeric>

namespace qonnx::cpu {
namespace {

constexpr int kLargestLevel = 3;

// The channel's common factor, with the sign that makes its largest weight negative, as in two's
// complement. A BatchNorm may have flipped it.
int FactorOf(const WeightMatrix& weights, size_t channel) {
  int factor = 0, least = 0, most = 0;
  for (size_t k = 0; k < weights.Depth(); ++k) {
    const int weight = weights.At(channel, k);
    if (factor != 1 && std::abs(weight) != factor) factor = std::gcd(factor, weight);
    least = std::min(least, weight), most = std::max(most, weight);
  }
  return most > -least ? -factor : factor;
}

}  // namespace

std::unique_ptr<const LowBit> LowBit::For(const DenseLayer& layer, size_t taps_per_run) {
  const WeightMatrix& weights = layer.weights;
  if (!layer.gemm.look_up || layer.takes_words) return nullptr;
  if (weights.inputs != layer.inputs || layer.inputs % 4) return nullptr;
  std::vector<int32_t> factors;
  std::bitset<2 * kLargestLevel + 1> occurs;
  for (size_t channel = 0; channel < weights.outputs; ++channel) {
    const int factor = factors.emplace_back(FactorOf(weights, channel));
    for (size_t k = 0; factor && k < weights.Depth(); ++k) {
      const int level = weights.At(channel, k) / factor;
      if (std::abs(level) > kLargestLevel) return nullptr;
      occurs[level + kLargestLevel] = true;
    }
  }
  if (occurs.none() || occurs.count() > 4) return nullptr;
  std::vector<int> levels;
  for (int level = -kLargestLevel; level <= kLargestLevel; ++level) {
    if (occurs[level + kLargestLevel]) levels.push_back(level);
  }
  levels.resize(levels.size() > 2 ? 4 : 2, levels.back());
  return std::unique_ptr<const LowBit>(new LowBit(layer, taps_per_run, factors, levels));
}

LowBit::LowBit(const DenseLayer& layer, size_t taps_per_run, std::vector<int32_t> factors,
               std::vector<int> levels)
    : layer_(layer),
      factors_(std::move(factors)),
      levels_(std::move(levels)),
      bits_(levels_.size() / 2),
      per_step_(4 / bits_),
      part_width_(kLookupStrips * 4 * layer.gemm.lanes),
      runs_(layer.weights.taps / taps_per_run),
      run_steps_(taps_per_run * layer.inputs / per_step_),
      tables_(16 << 2 * per_step_) {
  factors_.resize(parts() * part_width_), offsets_.resize(factors_.size());
  for (size_t channel = 0; channel < layer.outputs; ++channel) {
    int sum = 0;
    for (size_t k = 0; k < layer.weights.Depth(); ++k) sum += layer.weights.At(channel, k);
    offsets_[channel] = factors_[channel] ? kMiddleCode * sum / factors_[channel] : 0;
  }
  for (size_t entry = 0; entry < tables_.size(); ++entry) {
    for (size_t i = 0; i < per_step_; ++i) {
      const int code = entry >> (4 + 2 * i) & 3;
      tables_[entry] += (code - kMiddleCode) * levels_[(entry >> bits_ * i) % levels_.size()];
    }
  }
}

size_t LowBit::RoundSteps(int largest_code) const {
  const int code = std::max(kMiddleCode, largest_code - kMiddleCode);
  const size_t most = INT8_MAX / (per_step_ * code * std::max(-levels_.front(), levels_.back()));
  return DivideUp(run_steps_, DivideUp(run_steps_, most));
}

size_t LowBit::Rounds(int largest_code) const {
  return runs_ * DivideUp(run_steps_, RoundSteps(largest_code));
}

float LowBit::Cost(int largest_code) const {
  // The bytes of all rounds are summed in 16 bits.
  if (largest_code > kLargestCode || Rounds(largest_code) > UINT16_MAX / UINT8_MAX) {
    return std::numeric_limits<float>::infinity();
  }
  constexpr float kRound = 3, kStore = 6;
  const size_t strips = DivideUp(layer_.outputs, 4 * layer_.gemm.lanes);
  const float steps = runs_ * run_steps_ + kRound * Rounds(largest_code) + kStore;
  return strips * steps * layer_.gemm.lookup_cost;
}

// For each part, step and strip, a byte for each channel with the indexes of its levels.
std::vector<uint8_t> LowBit::Pack() const {
  const WeightMatrix& from = layer_.weights;
  const size_t lanes = layer_.gemm.lanes, strip = 4 * lanes, steps = runs_ * run_steps_;
  std::vector<uint8_t> packed(DivideUp(from.outputs, strip) * strip * steps);
  for (size_t channel = 0; channel < from.outputs; ++channel) {
    const size_t own = channel % part_width_, first = channel - own;
    const size_t width = std::min(part_width_, DivideUp(from.outputs - first, strip) * strip);
    const size_t place = own / strip * strip + own % lanes * 4 + own % strip / lanes;
    uint8_t* to = &packed[first * steps + place];
    for (size_t tap = 0; tap < from.taps; ++tap) {
      for (size_t input = 0; input < from.inputs; input += per_step_, to += width) {
        for (size_t i = 0; i < per_step_; ++i) {
          const int weight = from.At(channel, (input + i) * from.taps + tap);
          size_t index = 0;
          for (size_t j = 1; j < levels_.size(); ++j) {
            index = levels_[j] * factors_[channel] == weight ? j : index;
          }
          *to |= index << bits_ * i;
        }
      }
    }
  }
  return packed;
}

void LowBit::Run(const Band& band, const GemmRows& windows, int largest_code) const {
  const size_t size = (band.rows.size() - 1) * windows.line_step +
                      (windows.per_line - 1) * windows.step +
                      (windows.runs_down - 1) * windows.down_step +
                      (windows.runs_across - 1) * windows.across_step + windows.run_bytes;
  // Each step's codes become the place of their table, in two bytes.
  uint16_t* const places = Scratch<uint16_t>(kTransformed, {size / per_step_});
  if (!band.is_prepared) {
    layer_.gemm.choose_tables[bits_ - 1](windows.first, size / per_step_, places);
  }
  LookupBlock block{windows, nullptr, tables_.data(), nullptr, nullptr, 0, {}};
  GemmRows& rows = block.rows;
  rows.first = reinterpret_cast<const uint8_t*>(places);
  for (size_t* bytes :
       {&rows.step, &rows.line_step, &rows.down_step, &rows.across_step, &rows.run_bytes}) {
    *bytes = *bytes / per_step_ * sizeof(uint16_t);
  }
  block.round_bytes = RoundSteps(largest_code) * sizeof(uint16_t);
  const std::vector<uint8_t>& weights = weights_.Get([&] { return Pack(); });
  const auto own_part = [&](size_t panel) { return panel * parts() / layer_.panels.size(); };
  for (size_t part = own_part(band.parts.first); part < own_part(band.parts.end); ++part) {
    const size_t first = part * part_width_;
    const Panel panel{first, std::min(part_width_, layer_.outputs - first), 0,
                      part_width_ / layer_.gemm.lanes, 0};
    block.weights = &weights[first * runs_ * run_steps_];
    block.factors = &factors_[first], block.offsets = &offsets_[first];
    layer_.Compute(band, panel, [&](const Results& results) {
      block.results = results;
      layer_.gemm.look_up(block);
    });
  }
}

}  // namespace qonnx::cpu
