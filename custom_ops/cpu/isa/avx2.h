// The vector primitives for AVX2, with or without AVX-VNNI. portable.h says what each does.
#pragma once

#include <immintrin.h>

#include "arithmetic.h"
#include "cpu/isa/instruction_set.h"
#include "cpu/isa/packing.h"
#include "cpu/isa/partial.h"

namespace qonnx::cpu {
namespace {

struct Floats {
  __m256 lanes;

  Floats(__m256 vector) : lanes(vector) {}
  Floats() = default;
  explicit Floats(float value) : lanes(_mm256_set1_ps(value)) {}
};

inline Floats operator+(Floats a, Floats b) { return _mm256_add_ps(a.lanes, b.lanes); }
inline Floats operator-(Floats a, Floats b) { return _mm256_sub_ps(a.lanes, b.lanes); }
inline Floats operator*(Floats a, Floats b) { return _mm256_mul_ps(a.lanes, b.lanes); }
inline Floats operator/(Floats a, Floats b) { return _mm256_div_ps(a.lanes, b.lanes); }
inline Floats Fma(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a.lanes, b.lanes, c.lanes);
}
inline Floats Max(Floats a, Floats b) { return _mm256_max_ps(a.lanes, b.lanes); }
inline Floats Min(Floats a, Floats b) { return _mm256_min_ps(a.lanes, b.lanes); }
inline Floats Truncate(Floats a) {
  return _mm256_round_ps(a.lanes, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

template <bool kVnni>
struct Avx2 : PartialAccess {
  static constexpr Target kTarget = kVnni ? Target::kAvxVnni : Target::kAvx2;
  using F = Floats;
  using I = __m256i;
  static constexpr size_t kWidth = 8, kTileVectors = 2;
  static constexpr bool kHasQuads = true, kQuadsSaturate = !kVnni;

  static QONNX_INLINE F Load(const float* from, size_t count) { return Read<__m256>(from, count); }
  static QONNX_INLINE void Store(float* to, F value, size_t count) {
    Write(to, value.lanes, count);
  }
  static QONNX_INLINE void Store(uint8_t* to, F value, size_t count) {
    StoreCodes(to, _mm256_cvttps_epi32(value.lanes), Repeat(0), count);
  }
  static QONNX_INLINE I LoadInts(const int32_t* from) { return Read<I>(from, kWidth); }
  static QONNX_INLINE void StoreInts(int32_t* to, I value) { Write(to, value, kWidth); }
  static QONNX_INLINE I LoadBytes(const uint8_t* from, size_t count) {
    return Read<I>(from, count);
  }
  static QONNX_INLINE void StoreBytes(uint8_t* to, I bytes, size_t count) {
    Write(to, bytes, count);
  }
  static QONNX_INLINE I Repeat(int32_t value) { return _mm256_set1_epi32(value); }

  static QONNX_INLINE F ToFloats(I value) { return _mm256_cvtepi32_ps(value); }
  static QONNX_INLINE I Round(F value) { return _mm256_cvtps_epi32(value.lanes); }
  static QONNX_INLINE void StoreCodes(uint8_t* to, I codes, I zero, size_t count) {
    const I sum = _mm256_add_epi32(codes, zero);
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(sum), _mm256_extracti128_si256(sum, 1));
    Write(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)), count);
  }
  static QONNX_INLINE I Unpack(I bytes, int part) {
    const int at = 4 * part - 256;  // The upper three bytes are negative, and so give 0.
    const __m128i index = _mm_setr_epi32(at, at + 1, at + 2, at + 3);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(index));
  }
  static QONNX_INLINE I Pack(I a, I b, I c, I d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
  }
  static QONNX_INLINE I PackInOrder(I a, I b, I c, I d, I zero_pairs) {
    const I bytes = _mm256_packus_epi16(_mm256_adds_epi16(_mm256_packs_epi32(a, b), zero_pairs),
                                        _mm256_adds_epi16(_mm256_packs_epi32(c, d), zero_pairs));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  }

  static QONNX_INLINE I EvenBytes(I bytes) { return bytes & _mm256_set1_epi16(255); }
  static QONNX_INLINE I OddBytes(I bytes) { return _mm256_srli_epi16(bytes, 8); }
  // In assembly for the reason given in avx512.h.
  static QONNX_INLINE I AddPairs(I sums, I a, I b) {
    if constexpr (kVnni) {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "xm"(b));
    } else {
      asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(a, b)));
    }
    return sums;
  }
  static QONNX_INLINE I AddQuads(I sums, I codes, I weights) {
    if constexpr (kVnni) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(weights));
      return sums;
    } else {
      return AddPairs(sums, _mm256_maddubs_epi16(codes, weights), _mm256_set1_epi16(1));
    }
  }
  // Where quads saturate: to each 16-bit lane, the products of its two unsigned and signed bytes.
  static QONNX_INLINE I AddBytePairs(I sums, I unsigned_bytes, I signed_bytes) {
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes)));
    return sums;
  }
  static QONNX_INLINE I AddShortQuads(I sums, I codes, I weights) {
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(codes, weights)));
    return sums;
  }
  // A table of 16 bytes, and to each byte of `sums` the entry that its place names.
  static QONNX_INLINE I LoadTable(const int8_t* from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static QONNX_INLINE I AddLookedUp(I sums, I table, I places) {
    asm("vpaddb %1, %0, %0" : "+x"(sums) : "x"(_mm256_shuffle_epi8(table, places)));
    return sums;
  }
  template <int kShift>
  static QONNX_INLINE I Widen(const uint8_t* from) {
    const I counting = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    const I index = _mm256_slli_epi32(counting, kShift) | Repeat(~(255u << kShift));
    return _mm256_shuffle_epi8(_mm256_set1_epi64x(Read<int64_t>(from, kWidth)), index);
  }
  template <int kBits>
  static QONNX_INLINE I ShiftIn(I lanes, I top) {
    return _mm256_srli_epi32(lanes, kBits) | top;
  }
};

}  // namespace
}  // namespace qonnx::cpu
