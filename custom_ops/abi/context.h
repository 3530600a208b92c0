// What a kernel sees of onnxruntime: attributes, tensors, the thread pool and the CUDA stream.
// Failures throw.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "abi/ort_abi.h"

namespace qonnx {

using Shape = std::vector<int64_t>;

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <typename Signature, typename... Arguments>
void Call(const abi::Api* api, abi::Slot<Signature> slot, Arguments... arguments) {
  const std::unique_ptr<abi::Status, void (*)(abi::Status*)> status(slot.In(api)(arguments...),
                                                                    abi::ReleaseStatus.In(api));
  if (status) throw std::runtime_error(abi::GetErrorMessage.In(api)(status.get()));
}

template <typename T>
T* DataOf(const abi::Api* api, const abi::Value* value) {
  void* data;
  Call(api, abi::GetTensorMutableData, const_cast<abi::Value*>(value), &data);
  return static_cast<T*>(data);
}

template <typename T>
struct Tensor {
  const T* data;
  Shape shape;
  size_t size = 1;

  Tensor(const abi::Api* api, const abi::Value* value) {
    Require(value != nullptr, "an input is missing");
    abi::TensorInfo* info;
    Call(api, abi::GetTensorTypeAndShape, value, &info);
    const std::unique_ptr<abi::TensorInfo, void (*)(abi::TensorInfo*)> owner(
        info, abi::ReleaseTensorTypeAndShapeInfo.In(api));
    size_t rank;
    Call(api, abi::GetDimensionsCount, info, &rank);
    shape.resize(rank);
    Call(api, abi::GetDimensions, info, shape.data(), rank);
    for (const int64_t extent : shape) size *= static_cast<size_t>(extent);
    data = DataOf<const T>(api, value);
  }
};

class Attributes {
 public:
  Attributes(const abi::Api* api, const abi::KernelInfo* info) : api_(api), info_(info) {}

  // Those of one of several ops in a kernel: their names follow `prefix`, and their inputs are
  // counted from `first_input`.
  Attributes Part(std::string prefix, size_t first_input) const {
    Attributes part = *this;
    part.prefix_ = std::move(prefix), part.first_input_ = first_input;
    return part;
  }

  float Float(const std::string& name) const {
    float value;
    Call(api_, abi::KernelInfoGetAttribute_float, info_, (prefix_ + name).c_str(), &value);
    return value;
  }

  int64_t Int(const std::string& name, int64_t least = INT64_MIN, int64_t most = INT64_MAX) const {
    int64_t value;
    Call(api_, abi::KernelInfoGetAttribute_int64, info_, (prefix_ + name).c_str(), &value);
    CheckRange(name, value, least, most);
    return value;
  }

  // A node may leave it out, for `least`.
  int64_t OptionalInt(const std::string& name, int64_t least, int64_t most) const {
    int64_t value = least;
    abi::Status* missing =
        abi::KernelInfoGetAttribute_int64.In(api_)(info_, (prefix_ + name).c_str(), &value);
    if (missing) abi::ReleaseStatus.In(api_)(missing);
    CheckRange(name, value, least, most);
    return value;
  }

  bool Flag(const std::string& name) const { return OptionalInt(name, 0, 1); }

  std::vector<int64_t> Ints(const std::string& name, int64_t least, int64_t most) const {
    const std::string whole = prefix_ + name;
    size_t count = 0;
    Call(api_, abi::KernelInfoGetAttributeArray_int64, info_, whole.c_str(), nullptr, &count);
    std::vector<int64_t> values(count);
    Call(api_, abi::KernelInfoGetAttributeArray_int64, info_, whole.c_str(), values.data(), &count);
    for (const int64_t value : values) CheckRange(name, value, least, most);
    return values;
  }

  std::vector<int64_t> Ints(const std::string& name, size_t count, int64_t least,
                            int64_t most) const {
    std::vector<int64_t> values = Ints(name, least, most);
    if (values.size() == count) return values;
    throw std::invalid_argument(name + " must have " + std::to_string(count) + " values");
  }

  // Its data lives as long as the kernel.
  template <typename T>
  Tensor<T> Constant(size_t index) const {
    int is_constant = 0;
    const abi::Value* value = nullptr;
    Call(api_, abi::KernelInfoGetConstantInput_tensor, info_, first_input_ + index, &is_constant,
         &value);
    Require(is_constant != 0, "the weights and their parameters must be constants");
    return {api_, value};
  }

 private:
  static void CheckRange(const std::string& name, int64_t value, int64_t least, int64_t most) {
    if (least <= value && value <= most) return;
    throw std::invalid_argument(name + " must be from " + std::to_string(least) + " to " +
                                std::to_string(most));
  }

  const abi::Api* api_;
  const abi::KernelInfo* info_;
  std::string prefix_;
  size_t first_input_ = 0;
};

class Context {
 public:
  Context(const abi::Api* api, abi::KernelContext* context) : api_(api), context_(context) {}

  template <typename T>
  Tensor<T> Input(size_t index) const {
    const abi::Value* value = nullptr;
    Call(api_, abi::KernelContext_GetInput, context_, index, &value);
    return {api_, value};
  }

  template <typename T>
  std::optional<Tensor<T>> OptionalInput(size_t index) const {
    const abi::Value* value = nullptr;
    if (index < InputCount()) Call(api_, abi::KernelContext_GetInput, context_, index, &value);
    if (value == nullptr) return std::nullopt;
    return Tensor<T>(api_, value);
  }

  size_t InputCount() const { return Count(abi::KernelContext_GetInputCount); }
  size_t OutputCount() const { return Count(abi::KernelContext_GetOutputCount); }

  // Null for an optional output that the node leaves out.
  template <typename T>
  T* Output(const Shape& shape, size_t index = 0) const {
    abi::Value* value = nullptr;
    if (index > 0 && index >= OutputCount()) return nullptr;
    Call(api_, abi::KernelContext_GetOutput, context_, index, shape.data(), shape.size(), &value);
    return value ? DataOf<T>(api_, value) : nullptr;
  }

  void* Stream() const {
    void* stream;
    Call(api_, abi::KernelContext_GetGPUComputeStream, context_, &stream);
    return stream;
  }

  // Calls body(i) for each i in [0, count), on onnxruntime's thread pool.
  template <typename Body>
  void ForEach(size_t count, Body body) const {
    if (count == 1) return body(0);
    // An exception must not cross the pool's C frames.
    std::exception_ptr failure;
    std::mutex failure_lock;
    auto guarded = [&](size_t i) noexcept {
      try {
        body(i);
      } catch (...) {
        const std::lock_guard<std::mutex> lock(failure_lock);
        failure = std::current_exception();
      }
    };
    const auto trampoline = [](void* closure, size_t i) {
      (*static_cast<decltype(guarded)*>(closure))(i);
    };
    Call(api_, abi::KernelContext_ParallelFor, context_, +trampoline, count, size_t{0},
         static_cast<void*>(&guarded));
    if (failure) std::rethrow_exception(failure);
  }

  // Calls body(begin, end) on blocks that cover [0, count).
  template <typename Body>
  void ForBlocks(size_t count, size_t block, Body body) const {
    ForEach((count + block - 1) / block,
            [&](size_t i) { body(i * block, std::min(count, (i + 1) * block)); });
  }

 private:
  size_t Count(decltype(abi::KernelContext_GetInputCount) slot) const {
    size_t count;
    Call(api_, slot, context_, &count);
    return count;
  }

  const abi::Api* api_;
  abi::KernelContext* context_;
};

}  // namespace qonnx
