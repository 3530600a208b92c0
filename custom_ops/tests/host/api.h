// As much of onnxruntime as our library calls, for one node at a time.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "abi/ort_abi.h"
#include "tests/host/memory.h"

namespace qonnx::abi {

struct Status {
  std::string message;
};

struct Value {
  ElementType type;
  std::vector<int64_t> shape;
  std::shared_ptr<char> storage;
  char* data = nullptr;

  size_t ElementBytes() const {
    if (type == kInt64) return 8;
    return type == kUint8 || type == kInt8 ? 1 : type == kFloat16 || type == kUint16 ? 2 : 4;
  }
  size_t Bytes() const {
    size_t bytes = ElementBytes();
    for (const int64_t extent : shape) {
      if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes >> 33) throw std::bad_alloc();
    }
    return bytes;
  }
  // It starts `offset` elements past a cache line.
  void Allocate(host::Memory& memory, size_t offset) {
    storage = memory.Allocate(offset * ElementBytes() + Bytes());
    data = storage.get() + offset * ElementBytes();
  }
  void MoveTo(host::Memory& memory) {
    const Value old = *this;
    Allocate(memory, (data - storage.get()) / ElementBytes());
    memory.Copy(data, old.data, Bytes());
  }
};

struct TensorInfo {
  std::vector<int64_t> shape;
};

struct KernelInfo {
  std::map<std::string, float> floats;
  std::map<std::string, std::vector<int64_t>> ints;
  std::vector<Value> inputs;
};

struct KernelContext {
  const KernelInfo* node;
  host::Memory* memory;
  size_t output_offset;
  std::vector<Value> outputs;
};

struct Domain {
  std::vector<const CustomOp*> ops;
};

struct SessionOptions {
  Domain* domain;
};

struct Api {
  void (*slots[512])() = {};

  // Each body returns nothing, or throws.
  template <typename Signature, typename Body>
  void Fill(Slot<Signature> slot, Body body) {
    static const Body kept = body;
    Signature* function = [](auto... arguments) -> Status* {
      try {
        kept(arguments...);
        return nullptr;
      } catch (const std::exception& error) {
        return new Status{error.what()};
      }
    };
    Set(slot, function);
  }

  template <typename Signature>
  void Set(Slot<Signature> slot, std::common_type_t<Signature*> function) {
    slots[slot.index] = reinterpret_cast<void (*)()>(function);
  }

  template <typename Map>
  static const auto& Attribute(const Map& map, const std::string& name) {
    if (map.count(name) == 0) throw std::invalid_argument("no attribute " + name);
    return map.at(name);
  }

  Api() {
    Set(CreateStatus, [](ErrorCode, const char* text) { return new Status{text}; });
    Set(GetErrorMessage, [](const Status* status) { return status->message.c_str(); });
    Set(ReleaseStatus, [](Status* status) { delete status; });
    Set(ReleaseTensorTypeAndShapeInfo, [](TensorInfo* info) { delete info; });
    Fill(CreateCustomOpDomain, [](auto, Domain** out) {
      static Domain domain;
      *out = &domain;
    });
    Fill(CustomOpDomain_Add, [](auto domain, auto op) { domain->ops.push_back(op); });
    Fill(AddCustomOpDomain, [](auto options, auto domain) { options->domain = domain; });
    Fill(GetTensorMutableData, [](auto value, auto out) { *out = value->data; });
    Fill(GetTensorTypeAndShape, [](auto value, auto out) { *out = new TensorInfo{value->shape}; });
    Fill(GetDimensionsCount, [](auto info, auto out) { *out = info->shape.size(); });
    Fill(GetDimensions,
         [](auto info, auto out, size_t count) { std::copy_n(info->shape.begin(), count, out); });
    Fill(KernelInfoGetAttribute_float,
         [](auto node, auto name, auto out) { *out = Attribute(node->floats, name); });
    Fill(KernelInfoGetAttribute_int64,
         [](auto node, auto name, auto out) { *out = Attribute(node->ints, name).at(0); });
    Fill(KernelInfoGetAttributeArray_int64, [](auto node, auto name, auto out, auto count) {
      const auto& values = Attribute(node->ints, name);
      if (out) std::copy_n(values.begin(), *count, out);
      *count = values.size();
    });
    Fill(KernelInfoGetConstantInput_tensor, [](auto node, size_t i, auto is_constant, auto out) {
      *is_constant = 1, *out = &node->inputs.at(i);
    });
    Fill(KernelContext_GetInputCount,
         [](auto context, auto out) { *out = context->node->inputs.size(); });
    Fill(KernelContext_GetOutputCount,
         [](auto context, auto out) { *out = context->outputs.size(); });
    Fill(KernelContext_GetInput,
         [](auto context, size_t i, auto out) { *out = &context->node->inputs.at(i); });
    Fill(KernelContext_GetOutput, [](auto context, size_t i, auto shape, size_t rank, auto out) {
      Value& output = *(*out = &context->outputs.at(i));
      if (output.storage) return;
      output.shape.assign(shape, shape + rank);
      output.Allocate(*context->memory, context->output_offset);
    });
    Fill(KernelContext_GetGPUComputeStream,
         [](auto context, auto out) { *out = context->memory->Stream(); });
    Fill(KernelContext_ParallelFor, [](auto, auto body, size_t count, size_t, void* closure) {
      const auto every_other = [=](size_t first) {
        for (size_t i = first; i < count; i += 2) body(closure, i);
      };
      std::thread other(every_other, 1);
      every_other(0);
      other.join();
    });
  }
};

}  // namespace qonnx::abi
