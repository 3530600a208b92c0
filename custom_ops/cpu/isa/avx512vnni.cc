#include "cpu/isa/avx512.h"

namespace qonnx::cpu {

Kernels Avx512VnniKernels() { return KernelsFor<Avx512<true>>("avx512vnni", Avx512Table); }

}  // namespace qonnx::cpu
