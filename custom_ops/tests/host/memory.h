// Where the test host keeps tensors: in exactly as many bytes, so that sanitizers see any overrun.
#pragma once

#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>

namespace host {

// In milliseconds: some work, and a copy that moves as many bytes.
struct Times {
  double work, copy;
};

class Memory {
 public:
  virtual ~Memory() = default;

  virtual std::shared_ptr<char> Allocate(size_t bytes) {
    void* data = nullptr;
    if (posix_memalign(&data, 64, bytes)) throw std::bad_alloc();
    return {static_cast<char*>(std::memset(data, 0xcd, bytes)), std::free};
  }
  // In either direction. It waits for the kernels.
  virtual void Copy(char* to, const char* from, size_t bytes) { std::memcpy(to, from, bytes); }
  virtual void* Stream() { return nullptr; }
  virtual Times TimeBesideCopy(const std::function<void()>&, size_t) {
    throw std::runtime_error("only a GPU is timed");
  }
};

std::unique_ptr<Memory> GpuMemory(bool is_filled);

}  // namespace host
