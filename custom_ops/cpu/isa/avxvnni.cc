#include "cpu/isa/avx2.h"

namespace qonnx::cpu {

Kernels AvxVnniKernels() { return KernelsFor<Avx2<true>>("avxvnni", Avx2Table); }

}  // namespace qonnx::cpu
