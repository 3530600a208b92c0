#include "cpu/gemm/packed_weights.h"

#include <cstdlib>
#include <numeric>

#include "cpu/gemm/weight_memory.h"

namespace qonnx::cpu {

PackedWeights::PackedWeights(const GemmConfig& config, const Panels& panels, Packing packing,
                             size_t runs, size_t run_length, const Reader& read)
    : packing_(packing),
      saturates_(packing == kQuads && config.quads_saturate),
      lanes_(config.lanes),
      runs_(runs) {
  const size_t per_step = packing == kPairs ? 2 : 4;
  const size_t together = packing == kPairs ? 1 : config.quads_together;
  steps_ = DivideUp(run_length, per_step * together) * together;
  stored_steps_ = steps_ + (packing == kQuads && config.flips_codes);
  data_ = AllocateWeights<int32_t>({panels.vectors(), runs, stored_steps_, lanes_});
  const size_t stride = steps_ * per_step, steps = runs * stored_steps_;
  std::vector<int16_t> column(runs * stride);
  for (size_t index = 0; index < panels.size(); ++index) {
    const Panel& panel = panels[index];
    const size_t width = panel.vectors * lanes_;
    for (size_t c = 0; c < width; ++c) {
      if (c < panel.channels) {
        read(panel, panel.first_channel + c, column.data(), stride);
      } else {
        std::fill(column.begin(), column.end(), 0);
      }
      int32_t* to = data_.get() + panel.first_vector * steps * lanes_ + c * together;
      const int16_t* w = column.data();
      if (packing == kPairs) {
        for (size_t i = 0; i < steps; ++i, w += 2) to[i * width] = PackPair(w[0], w[1]);
        continue;
      }
      for (size_t run = 0; run < runs; ++run, to += stored_steps_ * width) {
        if (saturates_) NoteSums(w);
        if (stored_steps_ > steps_) to[steps_ * width] = 128 * std::accumulate(w, w + stride, 0u);
        for (size_t i = 0; i < steps_; i += together) {
          for (size_t j = 0; j < together; ++j, w += 4) {
            to[i * width + j] = PackQuad({w[0], w[1], w[2], w[3]});
          }
        }
      }
    }
  }
}

PackedWeights::PackedWeights(const GemmConfig& config, const Panels& panels, const uint8_t* matrix,
                             size_t depth, size_t channels, uint8_t shift)
    : packing_(kQuads),
      saturates_(false),
      lanes_(config.lanes),
      runs_(1),
      steps_(2 * DivideUp(depth, 8)),
      stored_steps_(steps_ + config.flips_codes),
      data_(AllocateWeights<int32_t>({panels.vectors(), stored_steps_, lanes_})) {
  const size_t together = config.quads_together;
  const std::vector<uint8_t> zeros(channels);
  std::vector<uint32_t> quads(channels + config.panel_vectors * lanes_), sums(quads.size());
  for (size_t step = 0; step < stored_steps_; ++step) {
    const auto row = [&](size_t k) { return k < depth ? matrix + k * channels : zeros.data(); };
    const uint8_t *a = row(4 * step), *b = row(4 * step + 1);
    const uint8_t *c = row(4 * step + 2), *d = row(4 * step + 3);
    uint8_t* __restrict const bytes = reinterpret_cast<uint8_t*>(quads.data());
    for (size_t i = 0; i < channels; ++i) {
      bytes[4 * i] = a[i] + shift, bytes[4 * i + 1] = b[i] + shift;
      bytes[4 * i + 2] = c[i] + shift, bytes[4 * i + 3] = d[i] + shift;
    }
    for (size_t i = 0; config.flips_codes && i < channels; ++i) {
      sums[i] += 128 * (int8_t(a[i]) + int8_t(b[i]) + int8_t(c[i]) + int8_t(d[i]));
    }
    // A panel's padding gets the next channels' weights, and sums that nothing reads.
    for (const Panel& panel : panels) {
      const size_t width = panel.vectors * lanes_, late = step % together;
      const uint32_t* from = &(step < steps_ ? quads : sums)[panel.first_channel];
      int32_t* to = const_cast<int32_t*>(From(panel)) + (step - late) * width + late;
      if (together == 1) std::copy_n(from, width, to);
      for (size_t i = 0; together > 1 && i < width; ++i) to[i * together] = from[i];
    }
  }
}

// A lane has two 16-bit sums: one takes the first two products of each step, and one the others.
void PackedWeights::NoteSums(const int16_t* run) {
  int sums[kShortLengths][2][2] = {};
  for (size_t first = 0; first < steps_; first += kLeastShortSteps) {
    int total[2] = {}, size[2] = {};
    for (size_t step = first; step < std::min(steps_, first + kLeastShortSteps); ++step) {
      for (size_t half = 0; half < 2; ++half) {
        const int a = run[4 * step + 2 * half], b = run[4 * step + 2 * half + 1];
        // Two products of opposite signs always fit.
        largest_pair_ = std::max(largest_pair_, std::abs(a + b));
        total[half] += a + b, size[half] += std::abs(a) + std::abs(b);
      }
    }
    for (size_t length = 0; length < kShortLengths; ++length) {
      const bool goes_on = first % (kLeastShortSteps << length);
      for (size_t half = 0; half < 2; ++half) {
        int (&sum)[2] = sums[length][half];
        sum[0] = goes_on * sum[0] + total[half], sum[1] = goes_on * sum[1] + size[half];
        largest_short_[length] = std::max(largest_short_[length], (sum[1] + std::abs(sum[0])) / 2);
      }
    }
  }
}

std::optional<Method> PackedWeights::MethodFor(int largest) const {
  if (!saturates_) return Method{packing_, 0};
  for (size_t length = kShortLengths; steps_ >= kLeastShortSteps && length-- > 0;) {
    if (largest * largest_short_[length] > INT16_MAX) continue;
    return Method{kShortQuads, 4 * kLeastShortSteps << length};
  }
  if (largest * largest_pair_ > INT16_MAX) return std::nullopt;
  return Method{kQuads, 0};
}

int PackedWeights::LargestThatMatters() const {
  if (!saturates_) return 0;
  const int safe = INT16_MAX / largest_pair_;
  if (safe < 255) return safe;
  return steps_ >= kLeastShortSteps ? std::min(255, INT16_MAX / largest_short_[0]) : 0;
}

}  // namespace qonnx::cpu
