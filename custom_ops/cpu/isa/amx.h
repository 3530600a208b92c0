// Intel's AMX: eight tile registers, each a matrix of up to 16 rows of 64 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qonnx::cpu {
namespace {

// The operand of ldtilecfg. With palette 0, the tiles are not in use.
struct alignas(64) TileShapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileShapes) == 64);

// In assembly, since GCC's intrinsics do not tell the optimizer which memory they touch.
struct Amx {
  static TileShapes Shapes() {
    TileShapes shapes;
    asm volatile("sttilecfg %0" : "=m"(shapes));
    return shapes;
  }
  // It also zeroes the tiles.
  static void SetShapes(const TileShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }

  template <int kTile>
  static void Load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void Store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  // sums[r][c] += the products of quad k of codes[r], unsigned, and quad c of weights[k], signed.
  template <int kSums, int kCodes, int kWeights>
  static void AddQuads() {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kCodes), "i"(kWeights));
  }
};

}  // namespace
}  // namespace qonnx::cpu
