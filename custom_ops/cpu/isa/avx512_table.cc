#include "cpu/isa/avx512_bytes.h"
#include "cpu/isa/instruction_set.h"

namespace qonnx::cpu {

// A word permute looks up 64 pairs of entries, so two of them cover the table.
void Avx512Table(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  const __m512i a = _mm512_loadu_si512(table), b = _mm512_loadu_si512(table + 64);
  const __m512i c = _mm512_loadu_si512(table + 128), d = _mm512_loadu_si512(table + 192);
  // Takes a code from the low byte of each word, and leaves its entry there.
  const auto look_up = [=](__m512i words) {
    const __m512i pair = _mm512_srli_epi16(words, 1);
    const __m512i pairs = _mm512_mask_blend_epi16(
        _mm512_test_epi16_mask(words, _mm512_set1_epi16(0x80)),
        _mm512_permutex2var_epi16(a, pair, b), _mm512_permutex2var_epi16(c, pair, d));
    const __mmask32 odd = _mm512_test_epi16_mask(words, _mm512_set1_epi16(1));
    return _mm512_mask_srli_epi16(pairs, odd, pairs, 8);
  };
  MapBytes(x, y, count, [=](__m512i codes) {
    const __m512i high = _mm512_slli_epi16(look_up(_mm512_srli_epi16(codes, 8)), 8);
    return _mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, look_up(codes), high);
  });
}

}  // namespace qonnx::cpu
