// Reads the attributes of a RowQuantizer.
#pragma once

#include "abi/context.h"
#include "jobs/quantizer.h"

namespace qonnx {

template <typename T>
const T* ConstantOfSize(const Attributes& attributes, size_t index, size_t size) {
  const auto tensor = attributes.Constant<T>(index);
  Require(tensor.size == size, "a constant does not have one value for each channel");
  return tensor.data;
}

inline RowQuantizer ReadQuantizer(const Attributes& attributes, const float* factors) {
  const auto code = [&](const char* name) {
    return static_cast<int32_t>(attributes.Int(name, 0, 255));
  };
  return {factors, attributes.Float("step"), code("zero"), code("low"), code("high")};
}

}  // namespace qonnx
