// The library's entry points.
#include <cstdio>

#include "cpu/device.h"
#include "cuda/ops.h"
#include "ops/block.h"
#include "ops/block_linear.h"
#include "ops/every_device.h"
#include "ops/float_depthwise.h"
#include "ops/formula.h"
#include "ops/layout.h"
#include "ops/nan_to_zero.h"
#include "ops/pad_pixels.h"
#include "ops/reductions.h"
#include "ops/scaled_codes.h"
#include "ops/transformer.h"

#ifdef _WIN32
#define QONNX_EXPORT extern "C" __declspec(dllexport)
#else
#define QONNX_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace qonnx {
namespace {

template <typename Input>
void AddBlock(Ops& ops, const char* name, abi::ElementType input) {
  Parameters inputs{{input}, 1};
  inputs.types.insert(inputs.types.end(), 5, abi::kUint8);
  for (size_t layer = 0; layer < IntegerBlock<Input>::kMostLayers; ++layer) {
    inputs.types.insert(inputs.types.end(), {abi::kInt8, abi::kFloat, abi::kInt32, abi::kUint8});
  }
  ops.AddGeneral<IntegerBlock<Input>>(name, inputs, {{abi::kUint8, abi::kUint8}, 1});
}

void AddFloatOps(Ops& ops) {
  Parameters inputs{{abi::kFloat}, 1};
  inputs.types.insert(inputs.types.end(), kFormulaCodes, abi::kUint8);
  inputs.types.insert(inputs.types.end(), kFormulaFloats, abi::kFloat);
  ops.AddGeneral<Formula<true>>("Formula", inputs, {{abi::kFloat, abi::kUint8}, 1});
  ops.AddGeneral<Formula<false>>("FormulaToCodes", inputs, {{abi::kUint8}});
  ops.Add<ReduceAxes>("ReduceAxes", {abi::kFloat}, abi::kFloat);
  ops.AddGeneral<GroupMoments>("GroupMoments", {Types(3, abi::kFloat)}, {Types(2, abi::kFloat), 1});
}

Ops DeviceOps() {
  Ops ops;
  AddDeviceOps<cpu::Device, BlockLinear>(ops);
  return ops;
}

Ops AllOps() {
  Ops ops = DeviceOps();
  AddTransformerOps(ops);
  AddFloatOps(ops);
  cuda::AddOps(ops);
  AddBlock<uint8_t>(ops, "IntegerBlock", abi::kUint8);
  AddBlock<float>(ops, "IntegerBlockFromFloat", abi::kFloat);
  ops.AddGeneral<GatherChannels>("GatherChannels",
                                 Variadic({abi::kUint8, abi::kFloat, abi::kFloat, abi::kUint8}),
                                 Variadic({abi::kUint8}));
  ops.Add<FloatDepthwise>("FloatDepthwise", {abi::kFloat, abi::kFloat, abi::kFloat}, abi::kFloat);
  ops.Add<SpreadPixels>("SpreadPixels", {abi::kUint8}, abi::kUint8);
  ops.Add<PadPixels>("PadPixels", {abi::kUint8, abi::kUint8}, abi::kUint8);
  ops.Add<NanToZero>("NanToZero", {abi::kFloat}, abi::kFloat);
  ops.Add<ScaledCodes>("ScaledCodes", {abi::kFloat, abi::kFloat, abi::kUint8}, abi::kUint8);
  return ops;
}

abi::Domain* CreateDomain(const abi::Api* api) {
  abi::Domain* domain;
  Call(api, abi::CreateCustomOpDomain, "qonnx_kernels", &domain);
  static const Ops ops = AllOps();
  for (const auto& op : ops) Call(api, abi::CustomOpDomain_Add, domain, op.get());
  return domain;
}

}  // namespace

QONNX_EXPORT abi::Status* RegisterCustomOps(abi::SessionOptions* options,
                                            const abi::ApiBase* base) noexcept {
  const abi::Api* api = base->GetApi(abi::kApiVersion);
  if (api == nullptr) {
    return abi::CreateStatus.In(base->GetApi(1))(abi::kFail,
                                                 "qonnx_kernels needs onnxruntime 1.17 or newer");
  }
  return Guarded(api, [&] {
    // Never released: it has to outlive every session.
    static abi::Domain* const domain = CreateDomain(api);
    Call(api, abi::AddCustomOpDomain, options, domain);
  });
}

// Writes, as JSON, what new kernels will use on this CPU and returns 0. Or writes why there can be
// none and returns 1.
QONNX_EXPORT int QonnxCpuSupport(char* text, size_t capacity) noexcept {
  try {
    const cpu::InstructionSet selected = cpu::SelectInstructionSet();
    std::string runnable;
    for (const cpu::InstructionSet& set : cpu::RunnableInstructionSets()) {
      runnable += (runnable.empty() ? "\"" : ", \"") + std::string(set.name) + '"';
    }
    std::snprintf(text, capacity,
                  R"({"instruction_set": "%s", "is_tuned": %s, "has_vnni": %s, "runnable": [%s]})",
                  selected.name, selected.is_tuned ? "true" : "false",
                  selected.HasVnni() ? "true" : "false", runnable.c_str());
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(text, capacity, "%s", error.what());
    return 1;
  }
}

// Those of the CPU's ops, or of the ones that every device has, with a space after each.
QONNX_EXPORT const char* QonnxKernelNames(int on_every_device) noexcept {
  const auto joined = [](const Ops& ops) {
    std::string names;
    for (const auto& op : ops) names.append(op->GetName(op.get())) += ' ';
    return names;
  };
  static const std::string all = joined(AllOps()), shared = joined(DeviceOps());
  return (on_every_device ? shared : all).c_str();
}

// Writes why no kernel can run on that GPU, or an empty text.
QONNX_EXPORT void QonnxCudaObstacle(int device, char* text, size_t capacity) noexcept {
  std::snprintf(text, capacity, "%s", cuda::Obstacle(device).c_str());
}

// The calling thread's current GPU, or -1.
QONNX_EXPORT int QonnxCudaCurrentDevice() noexcept { return cuda::CurrentDevice(); }
QONNX_EXPORT void QonnxCudaSetCurrentDevice(int device) noexcept { cuda::SetCurrentDevice(device); }

}  // namespace qonnx
