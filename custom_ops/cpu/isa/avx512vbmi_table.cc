#include "cpu/isa/avx512_bytes.h"
#include "cpu/isa/instruction_set.h"

namespace qonnx::cpu {

// A byte permute looks up 128 entries; the code's top bit picks the half.
void Avx512VbmiTable(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  const __m512i a = _mm512_loadu_si512(table), b = _mm512_loadu_si512(table + 64);
  const __m512i c = _mm512_loadu_si512(table + 128), d = _mm512_loadu_si512(table + 192);
  MapBytes(x, y, count, [=](__m512i codes) {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(codes), _mm512_permutex2var_epi8(a, codes, b),
                                  _mm512_permutex2var_epi8(c, codes, d));
  });
}

}  // namespace qonnx::cpu
