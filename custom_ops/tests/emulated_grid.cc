// Stands in for cuda/launch.cu: runs the CUDA kernels' own bodies on the host, thread by thread.
#include "cuda/device.h"
#include "cuda/ops.h"
#include "ops/pointwise.h"

namespace qonnx::cuda {
namespace {

struct Emulated {
  template <typename Job>
  static void Launch(const Job& job, unsigned blocks, void*) {
    // Last first, since a GPU promises no order.
    for (unsigned block = blocks; block-- > 0;) {
      const auto thread = [&](unsigned i) {
        return Thread{i, size_t{block} * kBlockThreads + i, size_t{blocks} * kBlockThreads};
      };
      Shared shared;
      std::memset(&shared, 0xa5, sizeof shared);
      for (unsigned i = 0; i < kBlockThreads; ++i) Share(job, thread(i), shared);
      for (unsigned i = kBlockThreads; i-- > 0;) Work(job, thread(i), shared);
    }
  }
};

}  // namespace

void AddOps(Ops& ops) { AddPointwiseOps<Device<Emulated>>(ops); }

std::string Obstacle(int) { return "This library only emulates CUDA."; }

}  // namespace qonnx::cuda
