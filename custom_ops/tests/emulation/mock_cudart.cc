// As much of the CUDA runtime as onnxruntime's CUDA provider needs to open and run a session on two
// GPUs that do not exist. Its own kernels are counted, and do nothing. Ours run on the emulated
// grid.
//
// Device memory is the host's, but only a copy or one of our kernels can touch it.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <utility>
#include <vector>

namespace {

struct Allocation {
  size_t bytes;
  int device;
};

// Never destroyed: onnxruntime frees memory while the process exits.
auto& allocations = *new std::map<void*, Allocation>;
thread_local int current_device;

using Graph = std::vector<std::function<void()>>;
// While a stream is captured, its work is noted here and not done.
Graph* recording;

template <typename Handle>
cudaError_t Create(Handle* handle) {
  static uintptr_t last = 16;
  *handle = reinterpret_cast<Handle>(++last);
  return cudaSuccess;
}

template <typename T>
cudaError_t Give(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

int mock_graph_launches;
int mock_copies_to_host, mock_copies_to_device, mock_foreign_kernels, mock_our_kernels;
// Those of our kernels that started while another GPU than that of the memory was current.
int mock_kernels_on_wrong_device;

static void ExposeMemory(bool is_exposed) {
  for (const auto& [start, allocation] : allocations) {
    mprotect(start, allocation.bytes, is_exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
}

void MockKernelRuns(bool runs) {
  ExposeMemory(runs);
  bool has_memory = false;
  for (const auto& each : allocations) has_memory |= each.second.device == current_device;
  mock_our_kernels += runs, mock_kernels_on_wrong_device += runs && !has_memory;
}

bool MockRecords(const std::function<void()>& work) {
  if (recording) recording->push_back(work);
  return recording;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return recording ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return Give(&recording, new Graph);
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return Give(graph, reinterpret_cast<cudaGraph_t>(std::exchange(recording, nullptr)));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return Give(out, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const auto& work : *reinterpret_cast<Graph*>(graph)) work();
  return ++mock_graph_launches, cudaSuccess;
}

cudaError_t cudaMalloc(void** out, size_t bytes) {
  if (recording) return cudaErrorStreamCaptureUnsupported;
  *out = mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[*out] = {bytes + 1, current_device};
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  if (start) munmap(start, allocations.at(start).bytes), allocations.erase(start);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  mock_copies_to_host += kind == cudaMemcpyDeviceToHost;
  mock_copies_to_device += kind == cudaMemcpyHostToDevice;
  ExposeMemory(true), std::memmove(to, from, bytes), ExposeMemory(false);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if (MockRecords([=] { cudaMemcpy(to, from, bytes, kind); })) return cudaSuccess;
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = 8, properties->warpSize = 32, properties->multiProcessorCount = 4;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int& size : properties->maxGridSize) size = 65535;
  for (int& size : properties->maxThreadsDim) size = 1024;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** out, size_t bytes) { return Give(out, std::malloc(bytes)); }
cudaError_t cudaFreeHost(void* start) { return std::free(start), cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return Give(count, 2); }
cudaError_t cudaGetDevice(int* device) { return Give(device, current_device); }
cudaError_t cudaSetDevice(int device) { return Give(&current_device, device); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* all) { return Give(free, *all = size_t{8} << 30); }
cudaError_t cudaRuntimeGetVersion(int* version) { return Give(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int* version) { return Give(version, CUDART_VERSION); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return Create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return Create(event); }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return Give(status, recording ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
const char* cudaGetErrorString(cudaError_t error) {
  const bool is_captured = error == cudaErrorStreamCaptureUnsupported;
  return is_captured ? "operation not permitted when stream is capturing" : "mock";
}
const char* cudaGetErrorName(cudaError_t) { return "mock"; }
// What nvcc makes of <<<...>>>.
int __cudaLaunchKernel() { return ++mock_foreign_kernels, 0; }

}  // extern "C"
