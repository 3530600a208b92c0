// A GEMM's weights, in the order in which its microkernel reads them.
#pragma once

#include <functional>
#include <optional>

#include "cpu/gemm/panels.h"

namespace qonnx::cpu {

struct Method {
  Packing packing;
  // As in GemmBlock.
  size_t short_bytes;
};

class PackedWeights {
 public:
  // Writes the weights of one channel, those of each run `stride` after those of the one before.
  using Reader = std::function<void(const Panel&, size_t channel, int16_t* to, size_t stride)>;

  // `packing` is kPairs or kQuads.
  PackedWeights(const GemmConfig& config, const Panels& panels, Packing packing, size_t runs,
                size_t run_length, const Reader& read);
  // Quads in one run, from bytes [depth, channels] plus `shift`.
  PackedWeights(const GemmConfig& config, const Panels& panels, const uint8_t* matrix, size_t depth,
                size_t channels, uint8_t shift = 0);

  size_t run_bytes() const { return 4 * steps_; }
  const int32_t* From(const Panel& panel, size_t run = 0) const {
    return data_.get() +
           (panel.first_vector * runs_ + run * panel.vectors) * stored_steps_ * lanes_;
  }

  // The quickest way that cannot saturate on codes up to `largest`.
  std::optional<Method> MethodFor(int largest) const;
  // Above this code, the method no longer changes.
  int LargestThatMatters() const;

 private:
  // Products are summed in int16 for 8, 16 or 32 steps.
  static constexpr size_t kLeastShortSteps = 8, kShortLengths = 3;

  void NoteSums(const int16_t* run);

  Packing packing_;
  bool saturates_;
  size_t lanes_, runs_, steps_, stored_steps_;
  std::shared_ptr<int32_t[]> data_;
  // The largest sum of weights of one sign that meet in 16 bits.
  int largest_pair_ = 1, largest_short_[kShortLengths] = {1, 1, 1};
};

}  // namespace qonnx::cpu
