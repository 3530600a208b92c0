// Presents a kernel class to onnxruntime as a custom op, and keeps exceptions on our side.
#pragma once

#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "abi/context.h"

namespace qonnx {

using Types = std::vector<abi::ElementType>;

// An op's inputs, or its outputs. Those from `required` on are `rest`: optional, or else one
// variadic parameter, which stands for one tensor or more. With kAnyType, their types may differ.
struct Parameters {
  Types types;
  size_t required = SIZE_MAX;
  abi::Presence rest = abi::kOptional;

  abi::Presence PresenceOf(size_t index) const { return index < required ? abi::kRequired : rest; }
  int IsHomogeneous() const { return types.back() != abi::kAnyType; }
};

// The last type is that of the variadic parameter.
inline Parameters Variadic(const Types& types) { return {types, types.size() - 1, abi::kVariadic}; }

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
// threads may call at once, and a `Device` that names its provider.
template <typename Kernel>
class Op : public abi::CustomOp {
 public:
  Op(const char* name, Parameters inputs, Parameters outputs, unsigned on_host)
      : abi::CustomOp{},
        name_(name),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        on_host_(on_host) {
    using Self = const abi::CustomOp*;
    version = abi::kApiVersion;
    GetName = [](Self op) { return Cast(op).name_; };
    GetExecutionProviderType = [](Self) { return Kernel::Device::kProvider; };
    GetInputTypeCount = [](Self op) { return Cast(op).inputs_.types.size(); };
    GetInputType = [](Self op, size_t index) { return Cast(op).inputs_.types[index]; };
    GetOutputTypeCount = [](Self op) { return Cast(op).outputs_.types.size(); };
    GetOutputType = [](Self op, size_t index) { return Cast(op).outputs_.types[index]; };
    GetInputCharacteristic = [](Self op, size_t i) { return Cast(op).inputs_.PresenceOf(i); };
    GetOutputCharacteristic = [](Self op, size_t i) { return Cast(op).outputs_.PresenceOf(i); };
    GetInputMemoryType = [](Self op, size_t index) {
      return Cast(op).on_host_ >> index & 1 ? abi::kHostInput : abi::kDefaultMemory;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = [](Self op) { return Cast(op).inputs_.IsHomogeneous(); };
    GetVariadicOutputHomogeneity = [](Self op) { return Cast(op).outputs_.IsHomogeneous(); };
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
  Parameters inputs_, outputs_;
  unsigned on_host_;
};

class Ops {
 public:
  // `on_host` has a bit for each input that stays in the host's memory, whatever the provider.
  template <typename Kernel>
  void Add(const char* name, Types inputs, abi::ElementType output, unsigned on_host = 0) {
    AddGeneral<Kernel>(name, {std::move(inputs)}, {{output}}, on_host);
  }

  template <typename Kernel>
  void AddGeneral(const char* name, Parameters inputs, Parameters outputs, unsigned on_host = 0) {
    ops_.push_back(
        std::make_shared<Op<Kernel>>(name, std::move(inputs), std::move(outputs), on_host));
  }

  auto begin() const { return ops_.begin(); }
  auto end() const { return ops_.end(); }

 private:
  std::vector<std::shared_ptr<const abi::CustomOp>> ops_;
};

}  // namespace qonnx
