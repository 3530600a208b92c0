// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include "cpu/avx512_bytes.h"
#include "cpu/float_loops.h"

namespace qonnx::cpu {
namespace {

struct Floats {
  __m512 lanes;

  Floats(__m512 vector) : lanes(vector) {}
  explicit Floats(float value) : lanes(_mm512_set1_ps(value)) {}
};

Floats operator+(Floats a, Floats b) { return _mm512_add_ps(a.lanes, b.lanes); }
Floats operator-(Floats a, Floats b) { return _mm512_sub_ps(a.lanes, b.lanes); }
Floats operator*(Floats a, Floats b) { return _mm512_mul_ps(a.lanes, b.lanes); }
Floats operator/(Floats a, Floats b) { return _mm512_div_ps(a.lanes, b.lanes); }
Floats Max(Floats a, Floats b) { return _mm512_max_ps(a.lanes, b.lanes); }
Floats Min(Floats a, Floats b) { return _mm512_min_ps(a.lanes, b.lanes); }
Floats Truncate(Floats a) {
  return _mm512_roundscale_ps(a.lanes, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

struct Avx512 {
  using F = Floats;
  static constexpr size_t kWidth = 16;

  static QONNX_INLINE __mmask16 First(size_t count) { return (1u << count) - 1; }
  static QONNX_INLINE F Load(const float* from, size_t count) {
    return _mm512_maskz_loadu_ps(First(count), from);
  }
  static QONNX_INLINE void Store(float* to, F value, size_t count) {
    _mm512_mask_storeu_ps(to, First(count), value.lanes);
  }
  static QONNX_INLINE void Store(uint8_t* to, F value, size_t count) {
    _mm_mask_storeu_epi8(to, First(count), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value.lanes)));
  }
};

// A word permute looks up 64 pairs of entries, so two of them cover the table.
void Table(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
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

}  // namespace

Kernels Avx512Kernels() { return FloatLoops<Avx512>::With("avx512", Table); }

}  // namespace qonnx::cpu
