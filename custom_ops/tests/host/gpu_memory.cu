#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "tests/host/memory.h"

namespace host {
namespace {

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

class Gpu : public Memory {
 public:
  // As in onnxruntime, the stream does not wait for the default one.
  explicit Gpu(bool is_filled) : is_filled_(is_filled) {
    Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  std::shared_ptr<char> Allocate(size_t bytes) override {
    char* data = nullptr;
    Check(cudaMalloc(&data, std::max<size_t>(bytes, 1)));
    if (is_filled_) Check(cudaMemsetAsync(data, 0xcd, bytes, stream_));
    return {data, [](char* each) { cudaFree(each); }};
  }

  void Copy(char* to, const char* from, size_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
    Check(cudaStreamSynchronize(stream_));
  }

  void* Stream() override { return stream_; }

  Times TimeBesideCopy(const std::function<void()>& work, size_t bytes) override {
    const auto from = Allocate(bytes / 2), to = Allocate(bytes / 2);
    const auto copy = [&] {
      Check(cudaMemcpyAsync(to.get(), from.get(), bytes / 2, cudaMemcpyDeviceToDevice, stream_));
    };
    constexpr int kRounds = 11;
    std::vector<double> works, copies;
    for (int round = 0; round < kRounds; ++round) {
      works.push_back(Time(work)), copies.push_back(Time(copy));
    }
    std::sort(works.begin(), works.end()), std::sort(copies.begin(), copies.end());
    return {works[kRounds / 2], copies[kRounds / 2]};
  }

 private:
  double Time(const std::function<void()>& work) {
    constexpr int kRuns = 10;
    cudaEvent_t start, end;
    Check(cudaEventCreate(&start)), Check(cudaEventCreate(&end));
    work();
    Check(cudaEventRecord(start, stream_));
    for (int i = 0; i < kRuns; ++i) work();
    Check(cudaEventRecord(end, stream_)), Check(cudaEventSynchronize(end));
    float milliseconds;
    Check(cudaEventElapsedTime(&milliseconds, start, end));
    Check(cudaEventDestroy(start)), Check(cudaEventDestroy(end));
    return milliseconds / kRuns;
  }

  bool is_filled_;
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Memory> GpuMemory(bool is_filled) { return std::make_unique<Gpu>(is_filled); }

}  // namespace host
