// The vector primitives for AVX-512, with or without VNNI. portable.h says what each does.
#pragma once

#include <immintrin.h>

#include "arithmetic.h"
#include "cpu/isa/instruction_set.h"
#include "cpu/isa/packing.h"

namespace qonnx::cpu {
namespace {

struct Floats {
  __m512 lanes;

  Floats(__m512 vector) : lanes(vector) {}
  Floats() = default;
  explicit Floats(float value) : lanes(_mm512_set1_ps(value)) {}
};

inline Floats operator+(Floats a, Floats b) { return _mm512_add_ps(a.lanes, b.lanes); }
inline Floats operator-(Floats a, Floats b) { return _mm512_sub_ps(a.lanes, b.lanes); }
inline Floats operator*(Floats a, Floats b) { return _mm512_mul_ps(a.lanes, b.lanes); }
inline Floats operator/(Floats a, Floats b) { return _mm512_div_ps(a.lanes, b.lanes); }
inline Floats Fma(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a.lanes, b.lanes, c.lanes);
}
inline Floats Max(Floats a, Floats b) { return _mm512_max_ps(a.lanes, b.lanes); }
inline Floats Min(Floats a, Floats b) { return _mm512_min_ps(a.lanes, b.lanes); }
inline Floats Truncate(Floats a) {
  return _mm512_roundscale_ps(a.lanes, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

// The accumulators are updated in assembly: from intrinsics, GCC copies each one at every step.
template <bool kVnni>
struct Avx512 {
  static constexpr Target kTarget = kVnni ? Target::kAvx512Vnni : Target::kAvx512;
  using F = Floats;
  using I = __m512i;
  static constexpr size_t kWidth = 16, kTileVectors = 4;
  static constexpr bool kHasQuads = true, kQuadsSaturate = !kVnni;

  static QONNX_INLINE __mmask16 First(size_t count) { return (1u << count) - 1; }
  static QONNX_INLINE __mmask64 FirstBytes(size_t count) { return ~uint64_t{0} >> (64 - count); }
  static QONNX_INLINE F Load(const float* from, size_t count) {
    return _mm512_maskz_loadu_ps(First(count), from);
  }
  static QONNX_INLINE void Store(float* to, F value, size_t count) {
    _mm512_mask_storeu_ps(to, First(count), value.lanes);
  }
  static QONNX_INLINE void Store(uint8_t* to, F value, size_t count) {
    _mm_mask_storeu_epi8(to, First(count), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value.lanes)));
  }
  static QONNX_INLINE I LoadInts(const int32_t* from) { return _mm512_loadu_si512(from); }
  static QONNX_INLINE void StoreInts(int32_t* to, I value) { _mm512_storeu_si512(to, value); }
  static QONNX_INLINE I LoadBytes(const uint8_t* from, size_t count) {
    return _mm512_maskz_loadu_epi8(FirstBytes(count), from);
  }
  static QONNX_INLINE void StoreBytes(uint8_t* to, I bytes, size_t count) {
    _mm512_mask_storeu_epi8(to, FirstBytes(count), bytes);
  }
  static QONNX_INLINE I Repeat(int32_t value) { return _mm512_set1_epi32(value); }

  static QONNX_INLINE F ToFloats(I value) { return _mm512_cvtepi32_ps(value); }
  static QONNX_INLINE I Round(F value) { return _mm512_cvtps_epi32(value.lanes); }
  static QONNX_INLINE void StoreCodes(uint8_t* to, I codes, I zero, size_t count) {
    const I raised = _mm512_max_epi32(_mm512_add_epi32(codes, zero), _mm512_setzero_si512());
    _mm512_mask_cvtusepi32_storeu_epi8(to, First(count), raised);
  }
  static QONNX_INLINE I Unpack(I bytes, int part) {
    const int at = 4 * part - 256;  // The upper three bytes are negative, and so give 0.
    return _mm512_shuffle_epi8(bytes, _mm512_set4_epi32(at + 3, at + 2, at + 1, at));
  }
  static QONNX_INLINE I Pack(I a, I b, I c, I d) {
    return _mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
  }
  static QONNX_INLINE I PackInOrder(I a, I b, I c, I d, I zero_pairs) {
    const I bytes = _mm512_packus_epi16(_mm512_adds_epi16(_mm512_packs_epi32(a, b), zero_pairs),
                                        _mm512_adds_epi16(_mm512_packs_epi32(c, d), zero_pairs));
    const I order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_permutexvar_epi32(order, bytes);
  }

  static QONNX_INLINE I EvenBytes(I bytes) { return bytes & _mm512_set1_epi16(255); }
  static QONNX_INLINE I OddBytes(I bytes) { return _mm512_srli_epi16(bytes, 8); }
  static QONNX_INLINE I AddPairs(I sums, I a, I b) {
    if constexpr (kVnni) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    } else {
      asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(_mm512_madd_epi16(a, b)));
    }
    return sums;
  }
  // To each lane, the products of its four unsigned codes and signed weights.
  static QONNX_INLINE I AddQuads(I sums, I codes, I weights) {
    if constexpr (kVnni) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
      return sums;
    } else {
      return AddPairs(sums, _mm512_maddubs_epi16(codes, weights), _mm512_set1_epi16(1));
    }
  }
  // Where quads saturate: to each 16-bit lane, the products of its two unsigned and signed bytes.
  static QONNX_INLINE I AddBytePairs(I sums, I unsigned_bytes, I signed_bytes) {
    asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(_mm512_maddubs_epi16(unsigned_bytes, signed_bytes)));
    return sums;
  }
  static QONNX_INLINE I AddShortQuads(I sums, I codes, I weights) {
    asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(_mm512_maddubs_epi16(codes, weights)));
    return sums;
  }
  static QONNX_INLINE I LoadTable(const int8_t* from) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static QONNX_INLINE I AddLookedUp(I sums, I table, I places) {
    asm("vpaddb %1, %0, %0" : "+v"(sums) : "v"(_mm512_shuffle_epi8(table, places)));
    return sums;
  }
  template <int kShift>
  static QONNX_INLINE I Widen(const uint8_t* from) {
    const I counting = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const I index = _mm512_slli_epi32(counting, kShift) | Repeat(~(255u << kShift));
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytes), index);
  }
  template <int kBits>
  static QONNX_INLINE I ShiftIn(I lanes, I top) {
    return _mm512_srli_epi32(lanes, kBits) | top;
  }
};

}  // namespace
}  // namespace qonnx::cpu
