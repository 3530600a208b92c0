// The ops for sequences, which only the CPU has.
#pragma once

#include "abi/op.h"
#include "ops/attention.h"
#include "ops/cached_attention.h"
#include "ops/every_device.h"
#include "ops/grouped_linear.h"
#include "ops/linear.h"
#include "ops/normalize.h"
#include "ops/recurrence.h"
#include "ops/rotary.h"

namespace qonnx {

inline void AddTransformerOps(Ops& ops) {
  using abi::kFloat, abi::kInt32, abi::kInt8, abi::kUint8;
  const Parameters linear{
      {kUint8, kInt8, kFloat, kFloat, kFloat, kInt32, kInt32, kUint8, kFloat, kFloat}, 9};
  ops.AddGeneral<Linear<float>>("Linear", linear, Variadic({kFloat}));
  ops.AddGeneral<Linear<uint8_t>>("LinearToCodes", linear, {{kUint8}});
  ops.AddGeneral<Linear<int32_t>>("LinearToSums", linear, {{kInt32}});
  ops.AddGeneral<GroupedLinear>("GroupedLinear", GroupedInputs(), Variadic({kFloat}));
  ops.AddGeneral<Normalize<true>>("Normalize", {Types(4, kFloat)}, {{kFloat, kUint8}, 1});
  ops.Add<Normalize<false>>("NormalizeToCodes", Types(4, kFloat), kUint8);
  ops.Add<Rotary>("Rotary", Types(3, kFloat), kFloat);
  ops.AddGeneral<Attention<float>>("Attention", {Types(6, kFloat), 3}, {{kFloat}});
  ops.AddGeneral<Attention<uint8_t>>(
      "IntegerAttention", {{kUint8, kUint8, kUint8, kFloat, kFloat, kFloat}, 3}, {{kFloat}});
  Parameters recurrent{Types(7, kFloat), 5};
  recurrent.types[1] = kInt8;
  ops.AddGeneral<Recurrence>("Recurrence", recurrent, {Types(3, kFloat), 1});
  Parameters cached{Types(10, kFloat), 5};
  cached.types[3] = kUint8, cached.types[4] = abi::kInt64;
  ops.AddGeneral<CachedAttention>("CachedAttention", cached, {{kFloat}});
}

}  // namespace qonnx
