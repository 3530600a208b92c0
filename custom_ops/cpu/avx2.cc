#include <immintrin.h>

#include <cstring>

#include "cpu/float_loops.h"

namespace qonnx::cpu {
namespace {

struct Floats {
  __m256 lanes;

  Floats(__m256 vector) : lanes(vector) {}
  explicit Floats(float value) : lanes(_mm256_set1_ps(value)) {}
};

Floats operator+(Floats a, Floats b) { return _mm256_add_ps(a.lanes, b.lanes); }
Floats operator-(Floats a, Floats b) { return _mm256_sub_ps(a.lanes, b.lanes); }
Floats operator*(Floats a, Floats b) { return _mm256_mul_ps(a.lanes, b.lanes); }
Floats operator/(Floats a, Floats b) { return _mm256_div_ps(a.lanes, b.lanes); }
Floats Max(Floats a, Floats b) { return _mm256_max_ps(a.lanes, b.lanes); }
Floats Min(Floats a, Floats b) { return _mm256_min_ps(a.lanes, b.lanes); }
Floats Truncate(Floats a) {
  return _mm256_round_ps(a.lanes, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

struct Avx2 {
  using F = Floats;
  static constexpr size_t kWidth = 8;

  static QONNX_INLINE F Load(const float* from, size_t count) {
    if (count == kWidth) return _mm256_loadu_ps(from);
    __m256 padded = _mm256_setzero_ps();
    std::memcpy(&padded, from, count * sizeof(float));
    return padded;
  }
  static QONNX_INLINE void Store(float* to, F value, size_t count) {
    if (count == kWidth) return _mm256_storeu_ps(to, value.lanes);
    std::memcpy(to, &value.lanes, count * sizeof(float));
  }
  static QONNX_INLINE void Store(uint8_t* to, F value, size_t count) {
    const __m256i whole = _mm256_cvttps_epi32(value.lanes);
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(words, words));
    std::memcpy(to, &bytes, count);
  }
};

// A byte shuffle looks up 16 entries, and gives 0 where the index has its top bit set. Lowering
// the index by 16 a row leaves rows 0 to r switched on for a code in row r; each row is stored
// XORed with the one before, so that their XOR is row r. The two halves of the table go apart.
void Table(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  const auto row = [table](int index) {
    return _mm256_broadcastsi128_si256(
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(table) + index));
  };
  __m256i changes[16];
  for (int r = 0; r < 16; ++r) changes[r] = r % 8 ? _mm256_xor_si256(row(r), row(r - 1)) : row(r);

  size_t i = 0;
  for (; i + 32 <= count; i += 32) {
    const __m256i codes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x + i));
    __m256i index = _mm256_and_si256(codes, _mm256_set1_epi8(0x7f));
    __m256i lower = _mm256_setzero_si256(), upper = lower;
    for (int r = 0; r < 8; ++r) {
      lower = _mm256_xor_si256(lower, _mm256_shuffle_epi8(changes[r], index));
      upper = _mm256_xor_si256(upper, _mm256_shuffle_epi8(changes[r + 8], index));
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(y + i), _mm256_blendv_epi8(lower, upper, codes));
  }
  for (; i < count; ++i) y[i] = table[x[i]];
}

}  // namespace

Kernels Avx2Kernels() { return FloatLoops<Avx2>::With("avx2", Table); }

}  // namespace qonnx::cpu
