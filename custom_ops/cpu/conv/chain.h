// Runs stages one after the other, on a few rows at a time, so that what passes between them stays
// in the cache.
#pragma once

#include <vector>

#include "abi/context.h"
#include "cpu/conv/stage.h"
#include "cpu/pointwise/lookup.h"
#include "cpu/scratch.h"
#include "jobs/pooling.h"

namespace qonnx::cpu {

struct ChainJob {
  const void* x;
  size_t images;
  // For each stage, and one to spare for Chain::Place.
  Geometry geometry[kMostStages + 1];
  // For each image, a code for each channel, if a stage takes that.
  const uint8_t* gate;
  const RunTimeInput* run_time;
  void* y;
  Residual residual;
  // Unless null, it gets the average of each of the result's channels, through the table.
  uint8_t* means;
  Average average;
  const uint8_t* means_table;
};

class Chain {
 public:
  void Add(std::unique_ptr<Stage> stage) { stages_.push_back(std::move(stage)); }
  // After a stage that turns its planes into pixels, if it takes planes and is the first.
  void Add(const ConvLayer&);
  size_t size() const { return stages_.size(); }
  // Gives the stages of that layer their geometry.
  void Place(size_t layer, const Images&, ChainJob&) const;

  void Run(const Context&, const ChainJob&) const;

 private:
  const PointwiseKernels kernels_;
  std::vector<std::unique_ptr<const Stage>> stages_;
  // For each layer, which stage is its convolution.
  std::vector<size_t> convolutions_;
};

// A chain of one layer, as each device offers it to the ops.
class Convolution {
 public:
  explicit Convolution(const ConvLayer& layer) { chain_.Add(layer); }
  // `y` holds codes if the layer has a table, and otherwise floats.
  void Run(const Context&, const Images&, void* y, const Residual& = {}) const;

 private:
  Chain chain_;
};

}  // namespace qonnx::cpu
