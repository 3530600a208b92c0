// Memory for packed weights. Layers share huge pages, since a decoding step reads all of them once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace qonnx::cpu {

// Uninitialized, and on a cache line.
std::shared_ptr<uint8_t> AllocateWeights(size_t bytes);

}  // namespace qonnx::cpu
