#include <cuda_runtime.h>

#include "cuda/device.h"
#include "cuda/ops.h"
#include "ops/every_device.h"

namespace qonnx::cuda {
namespace {

template <typename Job>
__global__ __launch_bounds__(KernelFor<Job>::kThreads,
                             KernelFor<Job>::kLeastResidentBlocks) void Kernel(const Job job) {
  __shared__ typename KernelFor<Job>::Memory memory;
  constexpr size_t kThreads = KernelFor<Job>::kThreads;
  const Thread thread{threadIdx.x, blockIdx.x, blockIdx.x * kThreads + threadIdx.x,
                      gridDim.x * kThreads};
  KernelFor<Job>::Run(job, thread, memory);
}

void Check(cudaError_t error, const char* problem) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string(problem) + ": " + cudaGetErrorString(error));
}

struct Gpu {
  template <typename Job>
  static void Launch(Job job, size_t blocks, void* stream) {
    void* arguments[] = {&job};
    // CUDA 12.4 has no overload for a pointer to a function.
    const auto* kernel = reinterpret_cast<const void*>(&Kernel<Job>);
    Check(cudaLaunchKernel(kernel, static_cast<unsigned>(blocks), KernelFor<Job>::kThreads,
                           arguments, 0, static_cast<cudaStream_t>(stream)),
          "a CUDA kernel did not start");
  }

  // The best of a few runs, since the first loads the kernel. A stream that is being recorded as a
  // CUDA graph cannot be waited for.
  template <typename Job>
  static std::optional<float> Time(const Job& job, size_t blocks, void* stream) {
    constexpr const char* kProblem = "CUDA could not time a kernel";
    constexpr int kRuns = 4;
    const auto queue = static_cast<cudaStream_t>(stream);
    cudaStreamCaptureStatus capture;
    Check(cudaStreamIsCapturing(queue, &capture), kProblem);
    if (capture != cudaStreamCaptureStatusNone) return std::nullopt;
    std::shared_ptr<CUevent_st> marks[kRuns + 1];
    for (auto& mark : marks) {
      cudaEvent_t event;
      Check(cudaEventCreate(&event), kProblem);
      mark.reset(event, cudaEventDestroy);
    }
    for (int run = 0; run <= kRuns; ++run) {
      if (run > 0) Launch(job, blocks, stream);
      Check(cudaEventRecord(marks[run].get(), queue), kProblem);
    }
    Check(cudaEventSynchronize(marks[kRuns].get()), kProblem);
    float least = INFINITY;
    for (int run = 0; run < kRuns; ++run) {
      float own;
      Check(cudaEventElapsedTime(&own, marks[run].get(), marks[run + 1].get()), kProblem);
      least = std::min(least, own);
    }
    return least;
  }

  static std::shared_ptr<const void> Upload(const void* data, size_t bytes, void* stream) {
    constexpr const char* kProblem = "CUDA could not take a layer's weights";
    void* copy;
    Check(cudaMalloc(&copy, bytes), kProblem);
    const std::shared_ptr<const void> owner(copy, cudaFree);
    const auto queue = static_cast<cudaStream_t>(stream);
    Check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyHostToDevice, queue), kProblem);
    // Another thread may run the layer on another stream next.
    Check(cudaStreamSynchronize(queue), kProblem);
    return owner;
  }
};

}  // namespace

void AddOps(Ops& ops) { AddDeviceOps<Device<Gpu>>(ops); }

int CurrentDevice() {
  int device;
  return cudaGetDevice(&device) == cudaSuccess ? device : -1;
}

void SetCurrentDevice(int device) { cudaSetDevice(device); }

std::string Obstacle(int device) {
  int count = 0, major = 0, minor = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && device >= count) {
    return "There is no GPU " + std::to_string(device) + ": CUDA sees " + std::to_string(count) +
           ". Choose another, or check CUDA_VISIBLE_DEVICES.";
  }
  if (error == cudaSuccess)
    error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (error == cudaSuccess)
    error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (error != cudaSuccess) {
    return std::string("CUDA finds no GPU (") + cudaGetErrorString(error) +
           "). It takes an NVIDIA GPU, and a driver for CUDA " +
           std::to_string(CUDART_VERSION / 1000) + " or newer: see what nvidia-smi says.";
  }
  if (10 * major + minor < 75)
    return "That GPU is too old. Use one with compute capability 7.5 or more.";
  return "";
}

}  // namespace qonnx::cuda
