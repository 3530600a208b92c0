#include <immintrin.h>

#include <cstring>

#include "cpu/avx2_table.h"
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

}  // namespace

Kernels Avx2Kernels() { return FloatLoops<Avx2>::With("avx2", Avx2Table); }

}  // namespace qonnx::cpu
