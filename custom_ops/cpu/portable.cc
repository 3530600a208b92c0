#include "cpu/float_loops.h"

namespace qonnx::cpu {
namespace {

struct Portable {
  using F = float;
  static constexpr size_t kWidth = 1;

  static F Load(const float* from, size_t) { return *from; }
  template <typename Output>
  static void Store(Output* to, F value, size_t) {
    *to = static_cast<Output>(value);
  }
};

void Table(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  for (size_t i = 0; i < count; ++i) y[i] = table[x[i]];
}

}  // namespace

Kernels PortableKernels() { return FloatLoops<Portable>::With("portable", Table); }

}  // namespace qonnx::cpu
