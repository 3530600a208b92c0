#include "cpu/gemm/weight_memory.h"

#include <algorithm>
#include <mutex>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace qonnx::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20, kChunk = 4 * kHugePage, kLine = 64;

std::shared_ptr<uint8_t> Allocate(size_t bytes, size_t alignment) {
  const std::align_val_t aligned{alignment};
  void* data = ::operator new(bytes, aligned);
#ifdef __linux__
  if (alignment == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<uint8_t*>(data), [=](uint8_t* all) { ::operator delete(all, aligned); }};
}

}  // namespace

std::shared_ptr<uint8_t> AllocateWeightBytes(size_t bytes) {
  // A small layer should not keep a chunk alive.
  if (bytes < (64 << 10)) return Allocate(bytes, kLine);
  if (bytes > kChunk / 2) return Allocate(bytes, kHugePage);
  static std::mutex lock;
  static std::weak_ptr<uint8_t> latest;
  static size_t used;
  const std::lock_guard<std::mutex> guard(lock);
  std::shared_ptr<uint8_t> chunk = latest.lock();
  if (!chunk || used + bytes > kChunk) latest = chunk = Allocate(kChunk, kHugePage), used = 0;
  const std::shared_ptr<uint8_t> part(chunk, chunk.get() + used);
  used += DivideUp(bytes, kLine) * kLine;
  return part;
}

}  // namespace qonnx::cpu
