// Stands in for cuda/launch.cu: runs the CUDA kernels' own bodies on the host.
#include <cstdlib>
#include <fstream>
#include <functional>

#include "cuda/device.h"
#include "cuda/ops.h"
#include "ops/every_device.h"
#include "tests/emulation/block.h"

// These are null unless mock_cudart.cc is in the process.
extern "C" {
__attribute__((weak, visibility("default"))) int cudaGetDevice(int*);
__attribute__((weak, visibility("default"))) int cudaSetDevice(int);
__attribute__((weak, visibility("default"))) void MockKernelRuns(bool);
__attribute__((weak, visibility("default"))) bool MockRecords(const std::function<void()>&);
}

namespace qonnx::cuda {
namespace {

std::mutex one_kernel_at_a_time;

// QONNX_EMULATE_CLOCK has a digit for each tile, with its time. Without it, nothing can be timed.
template <typename Shape>
std::optional<float> FakeTime(const TiledGemmJob<Shape>&) {
  std::optional<float> time;
  const char* digits = std::getenv("QONNX_EMULATE_CLOCK");
  for (int tile = 0; digits && tile < kGpuTileCount; ++tile) {
    WithTile(tile, [&](auto shape) {
      if (std::is_same_v<decltype(shape), Shape>) time = float(digits[tile] - '0');
    });
  }
  return time;
}

template <typename Job>
void Log(const char*, const Job&) {}

template <typename Shape>
void Log(const char* event, const TiledGemmJob<Shape>&) {
  if (const char* path = std::getenv("QONNX_EMULATE_LOG")) {
    std::ofstream(path, std::ios::app) << event << Shape::kChannels << '\n';
  }
}

struct Emulated {
  template <typename Job>
  static std::optional<float> Time(const Job& job, size_t, void*) {
    return Log("timed ", job), FakeTime(job);
  }

  template <typename Job>
  static void Launch(const Job& job, size_t blocks, void*) {
    using Kernel = KernelFor<Job>;
    if (MockRecords && MockRecords([=] { Launch(job, blocks, nullptr); })) return;
    const std::lock_guard<std::mutex> lock(one_kernel_at_a_time);
    Log("ran ", job);
    if (MockKernelRuns) MockKernelRuns(true);
    // On the heap, so that AddressSanitizer sees its ends.
    const auto memory = std::make_unique<typename Kernel::Memory>();
    // Last first, since a GPU promises no order.
    for (auto block = static_cast<unsigned>(blocks); block-- > 0;) {
      std::memset(memory.get(), 0xa5, sizeof *memory);
      emulated::RunBlock(Kernel::kThreads, block % 2, [&](unsigned i) {
        const Thread thread{i, block, size_t{block} * Kernel::kThreads + i,
                            blocks * Kernel::kThreads};
        Kernel::Run(job, thread, *memory);
      });
    }
    if (MockKernelRuns) MockKernelRuns(false);
  }

  static std::shared_ptr<const void> Upload(const void* data, size_t bytes, void*) {
    Require(!MockRecords || !MockRecords([] {}), "no upload is possible while stream is capturing");
    auto* copy = static_cast<char*>(std::memcpy(std::malloc(bytes), data, bytes));
    // For the test that a session notices a GPU that computes wrongly.
    if (std::getenv("QONNX_EMULATE_FAULT")) copy[0] ^= 0x55;
    return {copy, std::free};
  }
};

}  // namespace

void AddOps(Ops& ops) { AddDeviceOps<Device<Emulated>>(ops); }

std::string Obstacle(int) { return MockKernelRuns ? "" : "This library only emulates CUDA."; }

int CurrentDevice() {
  int device = -1;
  if (cudaGetDevice) cudaGetDevice(&device);
  return device;
}

void SetCurrentDevice(int device) {
  if (cudaSetDevice) cudaSetDevice(device);
}

}  // namespace qonnx::cuda
