// The vector primitives for Arm's NEON. portable.h says what each does.
#pragma once

#include <arm_neon.h>

#include "arithmetic.h"
#include "cpu/isa/instruction_set.h"
#include "cpu/isa/packing.h"
#include "cpu/isa/partial.h"

namespace qonnx::cpu {
namespace {

struct Floats {
  float32x4_t lanes;

  Floats(float32x4_t vector) : lanes(vector) {}
  Floats() = default;
  explicit Floats(float value) : lanes(vdupq_n_f32(value)) {}
};

inline Floats operator+(Floats a, Floats b) { return vaddq_f32(a.lanes, b.lanes); }
inline Floats operator-(Floats a, Floats b) { return vsubq_f32(a.lanes, b.lanes); }
inline Floats operator*(Floats a, Floats b) { return vmulq_f32(a.lanes, b.lanes); }
inline Floats operator/(Floats a, Floats b) { return vdivq_f32(a.lanes, b.lanes); }
inline Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c.lanes, a.lanes, b.lanes); }
// Arm's own maximum and minimum treat NaN and signed zeros otherwise.
inline Floats Max(Floats a, Floats b) {
  return vbslq_f32(vcgtq_f32(a.lanes, b.lanes), a.lanes, b.lanes);
}
inline Floats Min(Floats a, Floats b) {
  return vbslq_f32(vcltq_f32(a.lanes, b.lanes), a.lanes, b.lanes);
}
inline Floats Truncate(Floats a) { return vrndq_f32(a.lanes); }

struct Neon : PartialAccess {
  static constexpr Target kTarget = Target::kNeon;
  using F = Floats;
  using I = uint32x4_t;
  static constexpr size_t kWidth = 4, kTileVectors = 4;
  static constexpr bool kHasQuads = false, kQuadsSaturate = false;

  static QONNX_INLINE int32x4_t Signed(I value) { return vreinterpretq_s32_u32(value); }
  static QONNX_INLINE F Load(const float* from, size_t count) {
    return Read<float32x4_t>(from, count);
  }
  static QONNX_INLINE void Store(float* to, F value, size_t count) {
    Write(to, value.lanes, count);
  }
  static QONNX_INLINE void Store(uint8_t* to, F value, size_t count) {
    StoreCodes(to, Round(value), Repeat(0), count);
  }
  static QONNX_INLINE I LoadInts(const int32_t* from) { return Read<I>(from, kWidth); }
  static QONNX_INLINE void StoreInts(int32_t* to, I value) { Write(to, value, kWidth); }
  static QONNX_INLINE I LoadBytes(const uint8_t* from, size_t count) {
    return Read<I>(from, count);
  }
  static QONNX_INLINE void StoreBytes(uint8_t* to, I bytes, size_t count) {
    Write(to, bytes, count);
  }
  static QONNX_INLINE I Repeat(int32_t value) { return vdupq_n_u32(value); }

  static QONNX_INLINE F ToFloats(I value) { return vcvtq_f32_s32(Signed(value)); }
  static QONNX_INLINE I Round(F value) {
    return vreinterpretq_u32_s32(vcvtnq_s32_f32(value.lanes));
  }
  static QONNX_INLINE void StoreCodes(uint8_t* to, I codes, I zero, size_t count) {
    const I sum = vaddq_u32(codes, zero);
    Write(to, vgetq_lane_u32(Pack(sum, sum, sum, sum), 0), count);
  }
  static QONNX_INLINE I Unpack(I bytes, int part) {
    // The upper three bytes of each index are out of range, and so give 0.
    const I index = vaddq_u32(I{0, 1, 2, 3}, Repeat(4 * part - 256));
    return vreinterpretq_u32_u8(
        vqtbl1q_u8(vreinterpretq_u8_u32(bytes), vreinterpretq_u8_u32(index)));
  }
  static QONNX_INLINE int16x8_t Narrow(I a, I b) {
    return vqmovn_high_s32(vqmovn_s32(Signed(a)), Signed(b));
  }
  static QONNX_INLINE I Narrow(int16x8_t low, int16x8_t high) {
    return vreinterpretq_u32_u8(vqmovun_high_s16(vqmovun_s16(low), high));
  }
  static QONNX_INLINE I Pack(I a, I b, I c, I d) { return Narrow(Narrow(a, b), Narrow(c, d)); }
  static QONNX_INLINE I PackInOrder(I a, I b, I c, I d, I zero_pairs) {
    const int16x8_t zero = vreinterpretq_s16_u32(zero_pairs);
    return Narrow(vqaddq_s16(Narrow(a, b), zero), vqaddq_s16(Narrow(c, d), zero));
  }

  static QONNX_INLINE I EvenBytes(I bytes) { return vandq_u32(bytes, Repeat(0x00ff00ff)); }
  static QONNX_INLINE I OddBytes(I bytes) {
    return vreinterpretq_u32_u16(vshrq_n_u16(vreinterpretq_u16_u32(bytes), 8));
  }
  static QONNX_INLINE I AddPairs(I sums, I a, I b) {
    const int16x8_t left = vreinterpretq_s16_u32(a), right = vreinterpretq_s16_u32(b);
    const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
    return vaddq_u32(sums, vreinterpretq_u32_s32(vpaddq_s32(low, vmull_high_s16(left, right))));
  }
  static QONNX_INLINE I LoadTable(const int8_t* from) {
    return vreinterpretq_u32_s8(vld1q_s8(from));
  }
  static QONNX_INLINE I AddLookedUp(I sums, I table, I places) {
    const uint8x16_t found = vqtbl1q_u8(vreinterpretq_u8_u32(table), vreinterpretq_u8_u32(places));
    return vreinterpretq_u32_u8(vaddq_u8(vreinterpretq_u8_u32(sums), found));
  }
  template <int kShift>
  static QONNX_INLINE I Widen(const uint8_t* from) {
    return vshlq_n_u32(Unpack(Repeat(Read<int32_t>(from, kWidth)), 0), kShift);
  }
  template <int kBits>
  static QONNX_INLINE I ShiftIn(I lanes, I top) {
    return vsraq_n_u32(top, lanes, kBits);
  }
};

}  // namespace
}  // namespace qonnx::cpu
