// The ops that every device has.
#pragma once

#include "abi/op.h"
#include "half.h"
#include "ops/code_arithmetic.h"
#include "ops/hard_activations.h"
#include "ops/pact.h"
#include "ops/table.h"

namespace qonnx {

template <typename Device, typename T>
void AddFloatOps(Ops& ops, abi::ElementType type) {
  using abi::kFloat;
  ops.Add<HardActivation<Device, T, false>>("HardSigmoid", {type}, type);
  ops.Add<HardActivation<Device, T, true>>("HardSwish", {type}, type);
  ops.Add<Pact<Device, T, T>>("Pact", {type, kFloat, kFloat, kFloat, kFloat}, type);
  ops.Add<Pact<Device, T, uint8_t>>("PactCodes", {type, kFloat, kFloat}, abi::kUint8);
}

template <typename Device>
void AddPointwiseOps(Ops& ops) {
  using abi::kInt8, abi::kUint8;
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
