#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace qonnx::cpu {

// Applies `function` to 64 bytes at a time, masking the tail.
template <typename Function>
static inline void MapBytes(const uint8_t* x, uint8_t* y, size_t count, Function function) {
  size_t i = 0;
  for (; i + 64 <= count; i += 64) {
    // The CPU's own prefetcher stops at each page.
    constexpr size_t kAhead = 2048;
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(x + i) + kAhead));
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(y + i) + kAhead));
    _mm512_storeu_si512(y + i, function(_mm512_loadu_si512(x + i)));
  }
  if (i < count) {
    const __mmask64 tail = (uint64_t{1} << (count - i)) - 1;
    _mm512_mask_storeu_epi8(y + i, tail, function(_mm512_maskz_loadu_epi8(tail, x + i)));
  }
}

}  // namespace qonnx::cpu
