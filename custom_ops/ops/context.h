// What a kernel sees of onnxruntime: attributes, tensors and the thread pool. Failures throw.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "abi/ort_abi.h"

namespace qonnx {

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <typename Signature, typename... Arguments>
void Call(const abi::Api* api, abi::Slot<Signature> slot, Arguments... arguments) {
  const std::unique_ptr<abi::Status, void (*)(abi::Status*)> status(slot.In(api)(arguments...),
                                                                    abi::ReleaseStatus.In(api));
  if (status) throw std::runtime_error(abi::GetErrorMessage.In(api)(status.get()));
}

class Attributes {
 public:
  Attributes(const abi::Api* api, const abi::KernelInfo* info) : api_(api), info_(info) {}

  float Float(const char* name) const {
    float value;
    Call(api_, abi::KernelInfoGetAttribute_float, info_, name, &value);
    return value;
  }

  int64_t Int(const char* name) const {
    int64_t value;
    Call(api_, abi::KernelInfoGetAttribute_int64, info_, name, &value);
    return value;
  }

 private:
  const abi::Api* api_;
  const abi::KernelInfo* info_;
};

template <typename T>
struct Tensor {
  const T* data;
  std::vector<int64_t> shape;
  size_t size;
};

class Context {
 public:
  Context(const abi::Api* api, abi::KernelContext* context) : api_(api), context_(context) {}

  template <typename T>
  Tensor<T> Input(size_t index) const {
    const abi::Value* value = nullptr;
    Call(api_, abi::KernelContext_GetInput, context_, index, &value);
    Require(value != nullptr, "an input is missing");
    abi::TensorInfo* info;
    Call(api_, abi::GetTensorTypeAndShape, value, &info);
    const std::unique_ptr<abi::TensorInfo, void (*)(abi::TensorInfo*)> owner(
        info, abi::ReleaseTensorTypeAndShapeInfo.In(api_));
    size_t rank;
    Call(api_, abi::GetDimensionsCount, info, &rank);
    Tensor<T> tensor{Data<T>(const_cast<abi::Value*>(value)), std::vector<int64_t>(rank), 1};
    Call(api_, abi::GetDimensions, info, tensor.shape.data(), rank);
    for (const int64_t extent : tensor.shape) tensor.size *= static_cast<size_t>(extent);
    return tensor;
  }

  template <typename T>
  T* Output(const std::vector<int64_t>& shape) const {
    abi::Value* value;
    Call(api_, abi::KernelContext_GetOutput, context_, size_t{0}, shape.data(), shape.size(),
         &value);
    return Data<T>(value);
  }

  // Calls body(begin, end) on blocks that cover [0, count), on onnxruntime's thread pool.
  template <typename T, typename Body>
  void ForBlocks(size_t count, Body body) const {
    static_assert(std::is_nothrow_invocable_v<Body, size_t, size_t>, "it runs behind C frames");
    // Enough bytes of T that the work outweighs handing it to another thread.
    constexpr size_t kBlock = (256 << 10) / sizeof(T);
    if (count <= kBlock) return body(0, count);
    auto run_block = [&](size_t i) { body(i * kBlock, std::min(count, (i + 1) * kBlock)); };
    const auto trampoline = [](void* closure, size_t i) {
      (*static_cast<decltype(run_block)*>(closure))(i);
    };
    Call(api_, abi::KernelContext_ParallelFor, context_, +trampoline, (count - 1) / kBlock + 1,
         size_t{0}, static_cast<void*>(&run_block));
  }

 private:
  template <typename T>
  T* Data(abi::Value* value) const {
    void* data;
    Call(api_, abi::GetTensorMutableData, value, &data);
    return static_cast<T*>(data);
  }

  const abi::Api* api_;
  abi::KernelContext* context_;
};

}  // namespace qonnx
