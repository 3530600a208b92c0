// The ops for transformers, which only the CPU has.
#pragma once

#include "abi/op.h"
#include "ops/attention.h"
#include "ops/grouped_linear.h"
#include "ops/linear.h"
#include "ops/normalize.h"
#include "ops/rotary.h"

namespace qonnx {

inline void AddTransformerOps(Ops& ops) {
  using abi::kFloat, abi::kInt32, abi::kInt8, abi::kUint8;
  const Parameters linear{
      {kUint8, kInt8, kFloat, kFloat, kFloat, kInt32, kInt32, kUint8, kFloat, kFloat}, 9};
  ops.AddGeneral<Linear<float>>("Linear", linear, Variadic({kFloat}));
  ops.AddGeneral<Linear<uint8_t>>("LinearToCodes", linear, {{kUint8}});
  ops.AddGeneral<Linear<int32_t>>("LinearToSums", linear, {{kInt32}});
  ops.AddGeneral<GroupedLinear>(
      "GroupedLinear", {{kFloat, kUint8, kFloat, kFloat, kFloat, kUint8, kFloat, kFloat}, 7},
      Variadic({kFloat}));
  ops.AddGeneral<Normalize<true>>("Normalize", {Types(4, kFloat)}, {{kFloat, kUint8}, 1});
  ops.Add<Normalize<false>>("NormalizeToCodes", Types(4, kFloat), kUint8);
  ops.Add<Rotary>("Rotary", Types(3, kFloat), kFloat);
  ops.AddGeneral<Attention>("Attention", {Types(5, kFloat), 3}, {{kFloat}});
}

}  // namespace qonnx
