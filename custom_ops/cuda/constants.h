// A layer's constants on the GPU.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace qonnx::cuda {

template <typename T>
using OnGpu = std::shared_ptr<const T>;

template <typename Grid, typename T>
OnGpu<T> Upload(const std::vector<T>& values, void* stream) {
  return std::static_pointer_cast<const T>(
      Grid::Upload(values.data(), values.size() * sizeof(T), stream));
}

// Made at the first run: only while a node runs is it certain that the session's GPU is the current
// one.
template <typename Packed>
class PackedOnce {
 public:
  template <typename... Arguments>
  const Packed& Get(const Arguments&... arguments) const {
    std::call_once(is_packed_, [&] { packed_.emplace(arguments...); });
    return *packed_;
  }

 private:
  mutable std::once_flag is_packed_;
  mutable std::optional<Packed> packed_;
};

}  // namespace qonnx::cuda
