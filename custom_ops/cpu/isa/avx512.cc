#include "cpu/isa/avx512.h"

namespace qonnx::cpu {

Kernels Avx512Kernels() { return KernelsFor<Avx512<false>>("avx512", Avx512Table); }

}  // namespace qonnx::cpu
