#include <arm_neon.h>

#include "cpu/isa/instruction_set.h"

namespace qonnx::cpu {

// One instruction looks up 64 entries, and keeps the lanes whose index is out of range.
void NeonTable(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  const uint8x16x4_t a = vld1q_u8_x4(table), b = vld1q_u8_x4(table + 64);
  const uint8x16x4_t c = vld1q_u8_x4(table + 128), d = vld1q_u8_x4(table + 192);
  size_t i = 0;
  for (; i + 16 <= count; i += 16) {
    const uint8x16_t codes = vld1q_u8(x + i);
    const auto past = [&](uint8_t first) { return vsubq_u8(codes, vdupq_n_u8(first)); };
    const uint8x16_t lower = vqtbx4q_u8(vqtbl4q_u8(a, codes), b, past(64));
    vst1q_u8(y + i, vqtbx4q_u8(vqtbx4q_u8(lower, c, past(128)), d, past(192)));
  }
  for (; i < count; ++i) y[i] = table[x[i]];
}

}  // namespace qonnx::cpu
