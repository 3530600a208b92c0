// The loops that one instruction set provides. Each covers a contiguous run, on one thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qonnx::cpu {

struct PactParameters {
  // One value each for the whole run, or one for each element if `per_element`.
  const float* low;
  const float* step;
  const float* scale;
  const float* offset;
  bool per_element;
  float half;
  float top;
  float zero;
};

using FloatLoop = void(const float* x, float* y, size_t count);
template <typename Output>
using PactLoop = void(const float* x, Output* y, size_t count, const PactParameters&);
using TableLoop = void(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table);

struct Kernels {
  const char* name;
  FloatLoop* hard_sigmoid;
  FloatLoop* hard_swish;
  PactLoop<float>* pact;
  PactLoop<uint8_t>* pact_codes;
  TableLoop* table;
};

// Call one only on a CPU that has its instructions.
Kernels PortableKernels();
Kernels Avx2Kernels();
Kernels Avx512Kernels();
Kernels Avx512VbmiKernels();

// The best set for this CPU, or the one that the environment variable QONNX_ISA names.
// Throws if that one is unknown or cannot run here.
Kernels SelectKernels();

}  // namespace qonnx::cpu
