#include "cpu/pointwise/channel_lookup.h"

#include <cmath>
#include <cstring>

#include "cpu/scratch.h"

namespace qonnx::cpu {
namespace {

// By CurveShape, what the gate's argument is, as a multiple of the function's.
constexpr double kGateSlopes[kCurveShapes] = {1.0 / 6, -1.4426950408889634, 0};

// What is too large for the curve's arithmetic becomes 0, and is then found to miss.
float Within(double value, double limit) { return std::abs(value) <= limit ? float(value) : 0; }

double Read(const uint8_t (&bytes)[4]) {
  float value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace

ChannelLookup::ChannelLookup(const ChannelTable* tables, size_t channels)
    : tables_(tables), slopes_(channels + Curves::kOverhang), gains_(slopes_.size()) {
  uint8_t least = 255, most = 0;
  for (size_t channel = 0; channel < channels; ++channel) {
    for (const uint8_t code : tables[channel].codes) {
      least = std::min(least, code), most = std::max(most, code);
    }
  }
  const float x_zero = tables->x_zero;
  curves_ = {slopes_.data(), gains_.data(), channels, x_zero, tables->y_zero, least, most};
  const PointwiseKernels kernels;
  for (size_t shape = 0; shape < kCurveShapes && !loop_; ++shape) {
    for (size_t i = 0; i < slopes_.size(); ++i) {
      const double slope = Read(tables[i % channels].slope);
      // SiLU's power of two must stay finite, at the end of the codes where it is largest.
      const double reach = shape != kSiluCurve ? 0 : slope > 0 ? x_zero : 255 - x_zero;
      slopes_[i] = Within(slope * kGateSlopes[shape], std::min(126 / std::max(reach, 1e-9), 1e9));
      gains_[i] = Within(slope * Read(tables[i % channels].gain), 1 << 22);
    }
    missed_ = MissedBy(kernels.curves[shape]);
    // With more misses than this, the curve saves nothing.
    if (missed_.size() <= channels / 4) loop_ = kernels.curves[shape];
  }
}

std::vector<size_t> ChannelLookup::MissedBy(CurveLoop* loop) const {
  const size_t channels = curves_.channels;
  std::vector<uint8_t> codes(256 * channels);
  for (size_t code = 0; code < 256; ++code) std::memset(&codes[code * channels], code, channels);
  loop(codes.data(), codes.size(), curves_);
  std::vector<size_t> missed;
  for (size_t channel = 0; channel < channels; ++channel) {
    size_t code = 0;
    while (code < 256 && codes[code * channels + channel] == tables_[channel].codes[code]) ++code;
    if (code < 256) missed.push_back(channel);
  }
  return missed;
}

void ChannelLookup::operator()(uint8_t* codes, size_t pixels) const {
  const size_t channels = curves_.channels;
  if (!loop_) {
    for (uint8_t* x = codes; x != codes + pixels * channels; x += channels) {
      for (size_t channel = 0; channel < channels; ++channel) {
        x[channel] = tables_[channel].codes[x[channel]];
      }
    }
    return;
  }
  uint8_t* const kept = Scratch(kLookedUp, {missed_.size(), pixels});
  uint8_t* next = kept;
  for (const size_t channel : missed_) {
    const uint8_t* table = tables_[channel].codes;
    for (size_t pixel = 0; pixel < pixels; ++pixel)
      *next++ = table[codes[pixel * channels + channel]];
  }
  loop_(codes, pixels * channels, curves_);
  next = kept;
  for (const size_t channel : missed_) {
    for (size_t pixel = 0; pixel < pixels; ++pixel) codes[pixel * channels + channel] = *next++;
  }
}

}  // namespace qonnx::cpu
