#include "cpu/isa/avx2.h"

namespace qonnx::cpu {

Kernels Avx2Kernels() { return KernelsFor<Avx2<false>>("avx2", Avx2Table); }

}  // namespace qonnx::cpu
