#include "cuda/ops.h"

namespace qonnx::cuda {

void AddOps(Ops&) {}
int CurrentDevice() { return -1; }
void SetCurrentDevice(int) {}

std::string Obstacle(int) {
  return "Our kernel library was built without CUDA. Put nvcc on the PATH, and install "
         "qonnx-toolchain again with QONNX_CUDA=ON.";
}

}  // namespace qonnx::cuda
