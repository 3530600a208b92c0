// Applies a table of 256 codes for each channel.
//
// No vector instruction looks up in so many tables. So the codes are computed from a curve, which
// is checked against every entry first. The few channels where it misses one are looked up.
#pragma once

#include <vector>

#include "cpu/pointwise/lookup.h"
#include "jobs/convolution.h"

namespace qonnx::cpu {

class ChannelLookup {
 public:
  // The tables outlive it.
  ChannelLookup(const ChannelTable* tables, size_t channels);
  ChannelLookup(const ChannelLookup&) = delete;

  // In place, on whole pixels with the channels last.
  void operator()(uint8_t* codes, size_t pixels) const;

 private:
  std::vector<size_t> MissedBy(CurveLoop*) const;

  const ChannelTable* tables_;
  std::vector<float> slopes_, gains_;
  Curves curves_;
  // Null if every channel is looked up.
  CurveLoop* loop_ = nullptr;
  std::vector<size_t> missed_;
};

}  // namespace qonnx::cpu
