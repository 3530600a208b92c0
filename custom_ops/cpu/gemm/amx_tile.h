// The GEMM's tile for AMX. Sixteen steps of one vector of packed weights are a tile as they lie.
#pragma once

#include "cpu/gemm/microkernel.h"
#include "cpu/isa/amx.h"

namespace qonnx::cpu {
namespace {

template <typename Tiles, size_t kVectors>
class AmxMicrokernel {
  // Registers 0 to 3 hold the sums, and the three after this one the weights.
  static constexpr int kCodes = 4;
  static constexpr size_t kMostRows = 16, kMostBytes = 64;
  // A tile load waits for fresh stores, so rows are gathered well ahead.
  static constexpr size_t kGathered = 8 * kMostBytes;

 public:
  // All tiles of a block have one shape. So the last rows and steps overlap the ones before.
  explicit AmxMicrokernel(const GemmBlock& block)
      : block_(block),
        rows_(block.rows),
        depth_(rows_.runs_down * rows_.runs_across * rows_.run_bytes),
        chunk_(Least(depth_, kMostBytes)),
        height_(1 + (rows_.count - 1) / ((rows_.count + kMostRows - 1) / kMostRows)) {}

  void Run() const {
    TileShapes shapes{};
    shapes.palette = 1;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.rows[tile] = static_cast<uint8_t>(tile <= kCodes ? height_ : chunk_ / 4);
      shapes.row_bytes[tile] = static_cast<uint16_t>(tile == kCodes ? chunk_ : sizeof(I));
    }
    // onnxruntime's own kernels run on this thread too, and may count on their shapes.
    const TileShapes before = Tiles::Shapes();
    Tiles::SetShapes(shapes);
    for (size_t row = 0; row < rows_.count; row += height_) {
      RunTile(Least(row, rows_.count - height_));
    }
    Tiles::SetShapes(before);
  }

 private:
  template <int kVector = 0, typename Body>
  static QONNX_INLINE void ForVector(Body body) {
    body(std::integral_constant<int, kVector>());
    if constexpr (kVector + 1 < kVectors) ForVector<kVector + 1>(body);
  }

  void RunTile(size_t first) const {
    const uint8_t* starts[kMostRows];
    bool is_matrix = depth_ == rows_.run_bytes;
    for (size_t r = 0, line = first / rows_.per_line, x = first % rows_.per_line; r < height_;
         ++r) {
      starts[r] = rows_.first + line * rows_.line_step + x * rows_.step;
      is_matrix &= starts[r] == starts[0] + r * rows_.step;
      if (++x == rows_.per_line) x = 0, ++line;
    }
    ForVector([&](auto v) { Tiles::template Load<v>(block_.results.bias + v * kWidth, 0); });
    alignas(64) uint8_t gathered[kMostRows][kGathered];
    const size_t whole = depth_ - depth_ % chunk_;
    if (is_matrix) AddChunks(starts[0], rows_.step, 0, whole);
    for (size_t at = 0; !is_matrix && at < whole; at += kGathered) {
      const size_t count = Least(kGathered, whole - at);
      Gather(starts, at, count, gathered[0]);
      AddChunks(gathered[0], kGathered, at, count);
    }
    if (whole < depth_) {
      for (size_t r = 0; r < height_; ++r) std::memset(gathered[r], 0, kMostBytes);
      Gather(starts, whole, depth_ - whole, gathered[0] + whole + chunk_ - depth_);
      AddChunks(gathered[0], kGathered, depth_ - chunk_, chunk_);
    }
    Finish(first);
  }

  // Copies `count` bytes of each row, from its byte `at` on.
  void Gather(const uint8_t* const* starts, size_t at, size_t count, uint8_t* to) const {
    for (size_t run = at / rows_.run_bytes, skip = at % rows_.run_bytes; count; ++run, skip = 0) {
      const size_t size = Least(count, rows_.run_bytes - skip);
      const size_t from = run / rows_.runs_across * rows_.down_step +
                          run % rows_.runs_across * rows_.across_step + skip;
      for (size_t r = 0; r < height_; ++r) {
        for (size_t i = 0; i < size; i += kBytes) {
          const size_t part = Least(kBytes, size - i);
          Isa::StoreBytes(to + r * kGathered + i, Isa::LoadBytes(starts[r] + from + i, part), part);
        }
      }
      to += size, count -= size;
    }
  }

  void AddChunks(const uint8_t* codes, size_t stride, size_t at, size_t count) const {
    for (size_t i = 0; i < count; i += chunk_) {
      const int32_t* weights = block_.weights + (at + i) / 4 * kVectors * kWidth;
      Tiles::template Load<kCodes>(codes + i, stride);
      ForVector([&](auto v) {
        constexpr int kWeights = kCodes + 1 + v % 3;
        Tiles::template Load<kWeights>(weights + v * kWidth, kVectors * sizeof(I));
        Tiles::template AddQuads<v, kCodes, kWeights>();
      });
    }
  }

  void Finish(size_t first) const {
    constexpr size_t kTogether = 4;
    I sums[kMostRows / kTogether][kTogether][kVectors] = {};
    ForVector([&](auto v) { Tiles::template Store<v>(&sums[0][0][v], kVectors * sizeof(I)); });
    for (size_t r = 0; r < height_; r += kTogether) {
      StoreTile(sums[r / kTogether], block_.results, first + r, Least(kTogether, height_ - r));
    }
  }

  const GemmBlock& block_;
  const GemmRows& rows_;
  // The bytes of a row and those that one instruction takes, and the rows of a tile.
  const size_t depth_, chunk_, height_;
};

template <typename Tiles>
void MultiplyOnTiles(const GemmBlock& block) {
  // Setting the tiles' shapes takes a few hundred cycles, which small blocks do not repay.
  constexpr size_t kLeastRows = 8, kLeastBytes = 32;
  const GemmRows& rows = block.rows;
  if (rows.count < kLeastRows || rows.runs_down * rows.runs_across * rows.run_bytes < kLeastBytes) {
    return Multiply<kQuads>(block);
  }
  WithConstant<Isa::kTileVectors>((block.results.channels + kWidth - 1) / kWidth,
                                  [&](auto count) { AmxMicrokernel<Tiles, count>(block).Run(); });
}

template <typename Tiles>
void UseAmx(GemmConfig& config) {
  if (!SelectInstructionSet().has_amx) return;
  config.multiply[kQuads] = MultiplyOnTiles<Tiles>;
  // An estimate: Intel's peak is eight times VNNI's, and the loads take about half of that.
  config.has_quads = true, config.step_cost[kQuads] = 0.25f;
}

}  // namespace
}  // namespace qonnx::cpu
