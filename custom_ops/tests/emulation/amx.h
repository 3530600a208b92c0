// The instructions of cpu/isa/amx.h on any CPU. It aborts wherever the real ones would fault.
#pragma once

#include <cstdlib>
#include <cstring>

#include "cpu/isa/amx.h"

namespace qonnx::cpu {
namespace {

class EmulatedAmx {
 public:
  static TileShapes Shapes() { return shapes_; }

  static void SetShapes(const TileShapes& shapes) {
    Expect(shapes.palette <= 1 && shapes.start_row == 0);
    for (const uint8_t byte : shapes.reserved) Expect(byte == 0);
    for (size_t tile = 0; tile < 16; ++tile) {
      Expect(shapes.rows[tile] <= (tile < 8 ? 16 : 0) && shapes.row_bytes[tile] <= 64);
      Expect((shapes.rows[tile] == 0) == (shapes.row_bytes[tile] == 0));
    }
    shapes_ = shapes;
    std::memset(tiles_, 0, sizeof tiles_);
  }

  template <int kTile>
  static void Load(const void* from, size_t stride) {
    for (size_t row = 0; row < Rows(kTile); ++row) {
      const uint8_t* start = static_cast<const uint8_t*>(from) + row * stride;
      std::memcpy(tiles_[kTile][row], start, 4 * Quads(kTile));
    }
  }

  template <int kTile>
  static void Store(void* to, size_t stride) {
    for (size_t row = 0; row < Rows(kTile); ++row) {
      std::memcpy(static_cast<uint8_t*>(to) + row * stride, tiles_[kTile][row], 4 * Quads(kTile));
    }
  }

  template <int kSums, int kCodes, int kWeights>
  static void AddQuads() {
    static_assert(kSums != kCodes && kSums != kWeights && kCodes != kWeights);
    const size_t rows = Rows(kSums), columns = Quads(kSums), depth = Quads(kCodes);
    Expect(Rows(kCodes) == rows && Quads(kWeights) == columns && Rows(kWeights) == depth);
    for (size_t r = 0; r < rows; ++r) {
      for (size_t c = 0; c < columns; ++c) {
        uint32_t sum = tiles_[kSums][r][c];
        for (size_t k = 0; k < depth; ++k) {
          const uint32_t x = tiles_[kCodes][r][k], w = tiles_[kWeights][k][c];
          for (int at = 0; at < 32; at += 8) sum += uint8_t(x >> at) * int8_t(w >> at);
        }
        tiles_[kSums][r][c] = sum;
      }
    }
  }

 private:
  static void Expect(bool condition) {
    if (!condition) std::abort();
  }
  static size_t Rows(int tile) {
    Expect(shapes_.palette == 1 && shapes_.rows[tile] > 0);
    return shapes_.rows[tile];
  }
  static size_t Quads(int tile) {
    Expect(shapes_.row_bytes[tile] % 4 == 0);
    return shapes_.row_bytes[tile] / 4;
  }

  static inline thread_local TileShapes shapes_{};
  static inline thread_local uint32_t tiles_[8][16][16];
};

}  // namespace
}  // namespace qonnx::cpu
