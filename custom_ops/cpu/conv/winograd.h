// 3x3 convolution by Winograd's method, in integers, with the very sums of the direct one.
#pragma once

#include <vector>

#include "cpu/conv/dense_layer.h"

namespace qonnx::cpu {

class Winograd {
 public:
  static bool Suits(const DenseLayer&);
  explicit Winograd(const DenseLayer& layer) : layer_(layer) {}

  // The largest code whose transform fits bytes, or 0 if the weights' does not.
  int LargestForBytes() const;
  // The quickest form for so many outputs, unless the direct way is quicker still.
  std::optional<WinogradForm> Choose(size_t rows, size_t columns, int largest_code,
                                     bool allows_bytes = true) const;
  Cuts CutsFor(const Geometry&, size_t cost) const;
  // False if the band is left to the direct way.
  bool Run(const Band&, int largest_code) const;

 private:
  // What a transformed weight has beyond a byte.
  struct Outlier {
    size_t channel, position, input;
    int excess;
  };
  struct Weights {
    PackedWeights packed;
    // Only for bytes: the outliers by channel, and for each position each channel's sum.
    std::vector<Outlier> outliers;
    std::vector<int32_t> sums;
  };

  const Weights& Transformed(WinogradForm) const;
  size_t ChunkPixels() const;
  void Multiply(WinogradForm, const Weights&, Method, const WinogradInput&, const Panel&,
                WinogradOutput&) const;

  const DenseLayer& layer_;
  Lazy<Weights> weights_[kWinogradForms];
};

}  // namespace qonnx::cpu
