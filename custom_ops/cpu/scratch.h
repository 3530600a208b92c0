// Working memory of the calling thread. It only ever grows, so that later runs allocate nothing.
#pragma once

#include <cstdint>

#include "cpu/buffer.h"

namespace qonnx::cpu {

// An input stage, and three layers that each may have a second one.
constexpr size_t kMostLayers = 3, kMostStages = 1 + 2 * kMostLayers;

// What is in use at the same time. kStageRows is the first of one slot for each stage of a chain.
enum ScratchSlot {
  kPaddedRows,
  kTransformed,
  kProducts,
  kSums,
  kChannelSums,
  kLookedUp,
  kStageRows
};

inline Buffer<uint8_t>& ScratchBuffer(size_t slot) {
  thread_local Buffer<uint8_t> buffers[kStageRows + kMostStages];
  return buffers[slot];
}

// Its contents survive until more is asked for. A whole vector may be accessed at any element.
template <typename T = uint8_t>
T* Scratch(size_t slot, std::initializer_list<size_t> extents) {
  constexpr size_t kSlack = 256;
  Buffer<uint8_t>& buffer = ScratchBuffer(slot);
  const size_t bytes = CheckedProduct(extents) * sizeof(T) + kSlack;
  if (buffer.size() < bytes) buffer = Buffer<uint8_t>({bytes});
  return reinterpret_cast<T*>(buffer.data());
}

}  // namespace qonnx::cpu
