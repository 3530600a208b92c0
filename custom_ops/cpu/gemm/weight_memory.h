// Memory for packed weights. Layers share huge pages, since a decoding step reads all of them once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cpu/buffer.h"

namespace qonnx::cpu {

// Uninitialized, and on a cache line.
std::shared_ptr<uint8_t> AllocateWeightBytes(size_t bytes);

template <typename T>
std::shared_ptr<T[]> AllocateWeights(std::initializer_list<size_t> extents) {
  const std::shared_ptr<uint8_t> bytes = AllocateWeightBytes(CheckedProduct(extents) * sizeof(T));
  return {bytes, reinterpret_cast<T*>(bytes.get())};
}

}  // namespace qonnx::cpu
