// Presents a kernel class to onnxruntime as a custom op, and keeps exceptions on our side.
#pragma once

#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "abi/context.h"

namespace qonnx {

using Types = std::vector<abi::ElementType>;

template <typename Body>
abi::Status* Guarded(const abi::Api* api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return abi::CreateStatus.In(api)(abi::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return abi::CreateStatus.In(api)(abi::kFail, error.what());
  } catch (...) {
    return abi::CreateStatus.In(api)(abi::kFail, "unknown error in qonnx_kernels");
  }
}

// Kernel is built from Attributes, and has `void Compute(const Context&) const`, which many
// threads may call at once, and a `Device` that names its provider. Every op has one output.
template <typename Kernel>
class Op : public abi::CustomOp {
 public:
  Op(const char* name, Types inputs, abi::ElementType output, unsigned on_host)
      : abi::CustomOp{},
        name_(name),
        inputs_(std::move(inputs)),
        output_(output),
        on_host_(on_host) {
    using Self = const abi::CustomOp*;
    version = abi::kApiVersion;
    GetName = [](Self op) { return Cast(op).name_; };
    GetExecutionProviderType = [](Self) { return Kernel::Device::kProvider; };
    GetInputTypeCount = [](Self op) { return Cast(op).inputs_.size(); };
    GetInputType = [](Self op, size_t index) { return Cast(op).inputs_[index]; };
    GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetOutputType = [](Self op, size_t) { return Cast(op).output_; };
    GetInputCharacteristic = GetOutputCharacteristic = [](Self, size_t) { return abi::kRequired; };
    GetInputMemoryType = [](Self op, size_t index) {
      return Cast(op).on_host_ >> index & 1 ? abi::kHostInput : abi::kDefaultMemory;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 1; };
    CreateKernelV2 = [](Self, const abi::Api* api, const abi::KernelInfo* info, void** instance) {
      return Guarded(api, [&] { *instance = new Instance{api, Kernel(Attributes(api, info))}; });
    };
    KernelComputeV2 = [](void* pointer, abi::KernelContext* context) {
      const auto& instance = *static_cast<const Instance*>(pointer);
      return Guarded(instance.api,
                     [&] { instance.kernel.Compute(Context(instance.api, context)); });
    };
    KernelDestroy = [](void* instance) { delete static_cast<Instance*>(instance); };
  }

 private:
  struct Instance {
    const abi::Api* api;
    Kernel kernel;
  };

  static const Op& Cast(const abi::CustomOp* op) { return *static_cast<const Op*>(op); }

  const char* name_;
  Types inputs_;
  abi::ElementType output_;
  unsigned on_host_;
};

class Ops {
 public:
  // `on_host` has a bit for each input that stays in the host's memory, whatever the provider.
  template <typename Kernel>
  void Add(const char* name, Types inputs, abi::ElementType output, unsigned on_host = 0) {
    ops_.push_back(std::make_shared<Op<Kernel>>(name, std::move(inputs), output, on_host));
  }

  auto begin() const { return ops_.begin(); }
  auto end() const { return ops_.end(); }

 private:
  std::vector<std::shared_ptr<const abi::CustomOp>> ops_;
};

}  // namespace qonnx
