// The ops that every device has.
#pragma once

#include "abi/op.h"
#include "half.h"
#include "ops/code_arithmetic.h"
#include "ops/convolution.h"
#include "ops/dynamic_codes.h"
#include "ops/dynamic_layers.h"
#include "ops/hard_activations.h"
#include "ops/matmul.h"
#include "ops/pact.h"
#include "ops/pooling.h"
#include "ops/quantize.h"
#include "ops/stack_frames.h"
#include "ops/table.h"
#include "ops/word_bytes.h"

namespace qonnx {

template <typename Device, typename T>
void AddFloatOps(Ops& ops, abi::ElementType type) {
  using abi::kFloat;
  ops.Add<HardActivation<Device, T, false>>("HardSigmoid", {type}, type);
  ops.Add<HardActivation<Device, T, true>>("HardSwish", {type}, type);
  ops.Add<Pact<Device, T, T>>("Pact", {type, kFloat, kFloat, kFloat, kFloat}, type);
  ops.Add<Pact<Device, T, uint8_t>>("PactCodes", {type, kFloat, kFloat}, abi::kUint8);
}

// Those of a product whose weights have a scale for each group.
inline Parameters GroupedInputs() {
  using abi::kFloat, abi::kUint8;
  return {{kFloat, kUint8, kFloat, kFloat, kFloat, kUint8, kFloat, kFloat}, 7};
}

template <typename Device>
void AddLayerOps(Ops& ops) {
  using abi::kFloat, abi::kInt32, abi::kInt8, abi::kUint8;
  // Inputs 1 to 4 are constants, which the host packs.
  const unsigned on_host = Device::kIsHost ? 0 : 0b11110;
  const Types to_codes{kUint8, kInt8, kFloat, kInt32, kUint8};
  ops.Add<IntegerConv<Device, uint8_t>>("IntegerConv", to_codes, kUint8, on_host);
  ops.Add<IntegerConv<Device, uint8_t, true>>(
      "IntegerConvAdd", {kUint8, kInt8, kFloat, kInt32, kUint8, kUint8, kUint8}, kUint8, on_host);
  ops.Add<IntegerConv<Device, float>>("IntegerConvToFloat", {kUint8, kInt8, kFloat, kFloat}, kFloat,
                                      on_host);
  ops.Add<IntegerConv<Device, float, false, true>>(
      "IntegerConvToFloatPixels", {kUint8, kInt8, kFloat, kFloat}, kFloat, on_host);
  ops.AddGeneral<StackFrames<Device>>("StackFrames", {Types(2, kUint8), 1}, {{kUint8}});
  ops.Add<WordBytes<Device>>("WordBytes", {abi::kUint16}, kUint8);
  ops.Add<IntegerMatMul<Device, uint8_t>>("IntegerMatMul", to_codes, kUint8, on_host);
  ops.Add<IntegerMatMul<Device, float>>("IntegerMatMulToFloat",
                                        {kUint8, kInt8, kFloat, kInt32, kFloat}, kFloat, on_host);
  const Types dynamic{kUint8, kInt8, kFloat, kUint8, kFloat};
  ops.Add<DynamicLayer<Device, ConvSpec>>("DynamicConv", dynamic, kFloat, on_host & 0b110);
  ops.Add<DynamicLayer<Device, ProductSpec>>("DynamicMatMul", dynamic, kFloat, on_host & 0b110);
  ops.Add<WindowPool<Device, false>>("IntegerMaxPool", {kUint8}, kUint8);
  ops.Add<WindowPool<Device, true>>("IntegerAveragePool", {kUint8}, kUint8);
  ops.Add<GlobalPool<Device, uint8_t>>("IntegerGlobalAveragePool", {kUint8}, kUint8);
  ops.Add<GlobalPool<Device, float>>("ImageMean", {kUint8}, kFloat);
}

template <typename Device, typename BlockLinear = typename Device::BlockLinear>
void AddDeviceOps(Ops& ops) {
  using abi::kInt8, abi::kUint8;
  AddLayerOps<Device>(ops);
  ops.AddGeneral<BlockLinear>("BlockLinear", GroupedInputs(), Variadic({abi::kFloat}),
                              Device::kIsHost ? 0 : 0b111110);
  ops.Add<QuantizeCodes<Device>>("QuantizeCodes", {abi::kFloat, kUint8}, kUint8);
  ops.AddGeneral<DynamicCodes<Device>>("DynamicCodes", {{abi::kFloat}},
                                       {{kUint8, abi::kFloat, kUint8}});
  AddFloatOps<Device, float>(ops, abi::kFloat);
  AddFloatOps<Device, Half>(ops, abi::kFloat16);
  for (const abi::ElementType from : {kUint8, kInt8}) {
    for (const abi::ElementType to : {kUint8, kInt8})
      ops.Add<Table<Device>>("Table", {from, to}, to);
  }
  ops.Add<CodeArithmetic<Device, Form::kMul>>("IntegerMul", Types(3, kUint8), kUint8);
  ops.Add<CodeArithmetic<Device, Form::kAdd>>("IntegerAdd", Types(3, kUint8), kUint8);
  ops.Add<CodeArithmetic<Device, Form::kMulAdd>>("IntegerMulAdd", Types(4, kUint8), kUint8);
  ops.Add<CodeArithmetic<Device, Form::kAddMul>>("IntegerAddMul", Types(5, kUint8), kUint8);
}

}  // namespace qonnx
