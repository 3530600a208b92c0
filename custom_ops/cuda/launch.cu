#include <cuda_runtime.h>

#include "cuda/device.h"
#include "cuda/ops.h"
#include "ops/pointwise.h"

namespace qonnx::cuda {
namespace {

template <typename Job>
__global__ __launch_bounds__(kBlockThreads) void Kernel(const Job job) {
  __shared__ Shared shared;
  const Thread thread{threadIdx.x, size_t{blockIdx.x} * kBlockThreads + threadIdx.x,
                      size_t{gridDim.x} * kBlockThreads};
  Share(job, thread, shared);
  __syncthreads();
  Work(job, thread, shared);
}

struct Gpu {
  template <typename Job>
  static void Launch(Job job, unsigned blocks, void* stream) {
    void* arguments[] = {&job};
    const cudaError_t error = cudaLaunchKernel(Kernel<Job>, blocks, kBlockThreads, arguments, 0,
                                               static_cast<cudaStream_t>(stream));
    if (error != cudaSuccess) {
      throw std::runtime_error(std::string("a CUDA kernel did not start: ") +
                               cudaGetErrorString(error));
    }
  }
};

}  // namespace

void AddOps(Ops& ops) { AddPointwiseOps<Device<Gpu>>(ops); }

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
