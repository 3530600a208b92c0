// The loops are written once, for any `Isa`. isa/portable.cc defines what each of its members does.
//
// Define an Isa in an unnamed namespace, and use no standard container beside it: otherwise the
// linker may hand code that was built for one instruction set to another.
#pragma once

#include "cpu/loops/codes.h"
#include "cpu/loops/dense.h"
#include "cpu/loops/depthwise.h"
#include "cpu/loops/floats.h"

namespace qonnx::cpu {

template <typename Isa, Packing kPacking>
ConvolutionLoops ConvolutionLoopsFor() {
  return {DenseLoop<Isa, kPacking, uint8_t>::Run, DenseLoop<Isa, kPacking, float>::Run,
          DepthwiseLoops<Isa, kPacking>::Spread, DepthwiseLoops<Isa, kPacking>::Run};
}

template <typename Isa>
Kernels KernelsFor(const char* name, TableLoop* table) {
  using Floats = FloatLoops<Isa>;
  using Codes = CodeLoops<Isa>;
  Kernels kernels{};
  kernels.name = name;
  kernels.hard_sigmoid = Floats::HardSigmoidLoop;
  kernels.hard_swish = Floats::HardSwishLoop;
  kernels.pact = Floats::template Pact<float>;
  kernels.pact_codes = Floats::template Pact<uint8_t>;
  kernels.scaled_codes = Floats::ScaledCodes;
  kernels.table = table;
  kernels.clamp = Codes::Clamp;
  kernels.largest = Codes::Largest;
  kernels.multiply = Codes::template Apply<Product>;
  kernels.add = Codes::template Apply<Sum>;
  kernels.sum_pixels = Codes::SumPixels;
  kernels.interleave = Codes::Interleave;
  kernels.lanes = Isa::kWidth;
  kernels.dense_vectors = Isa::kDenseVectors;
  kernels.convolution[kPairs] = ConvolutionLoopsFor<Isa, kPairs>();
  if constexpr (Isa::kHasQuads) {
    kernels.quads_saturate = Isa::kQuadsSaturate;
    kernels.convolution[kQuads] = ConvolutionLoopsFor<Isa, kQuads>();
  }
  return kernels;
}

}  // namespace qonnx::cpu
