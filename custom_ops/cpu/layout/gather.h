// Makes each channel of some images from one channel of others.
#pragma once

#include <vector>

#include "abi/context.h"
#include "cpu/layout/config.h"
#include "cpu/pointwise/lookup.h"

namespace qonnx::cpu {

class ChannelGather {
 public:
  struct Plan {
    // The channels of each input and of each output.
    std::vector<size_t> inputs, outputs;
    // For each channel of all outputs, a channel of all inputs, or -1 - code for a constant.
    Shape sources;
    // 256 codes for each input. They outlive the gather.
    const uint8_t* tables;
    // Empty, or a line for each channel of all outputs, which follows the table.
    std::vector<float> slopes, offsets;
    uint8_t least, most;
  };

  explicit ChannelGather(Plan);
  const Plan& plan() const { return plan_; }
  void Run(const Context&, const uint8_t* const* x, uint8_t* const* y, size_t pixels) const;

 private:
  // A channel of one input, or a constant code.
  struct Place {
    size_t input, channel;
  };
  static constexpr size_t kConstant = SIZE_MAX;
  // `count` consecutive channels from `first`, each followed by one from `second` if it is zipped.
  struct Move {
    Place first, second;
    size_t to, count;
    bool is_zipped;
  };

  static std::vector<Move> FindMoves(const Place* places, size_t count);
  void RunBlock(const uint8_t* const* x, uint8_t* const* y, size_t first, size_t pixels) const;

  Plan plan_;
  // For each output.
  std::vector<std::vector<Move>> moves_;
  // For each input: how many channels precede it, and its table unless that is the identity.
  std::vector<size_t> starts_;
  std::vector<std::optional<Lookup>> lookups_;
  const LayoutConfig layout_ = SelectConfig<LayoutConfig>();
  const PointwiseKernels kernels_;
};

}  // namespace qonnx::cpu
