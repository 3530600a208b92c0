// A convolution as an implicit GEMM on tensor cores: output pixels by output channels, summed
// over k = tap * input channels + input channel. A matrix product is the case of one tap.
//
// A block computes one tile. It gathers kDepth bytes of each pixel's window into shared memory,
// kStages - 1 steps ahead of the step that its warps multiply.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/fragments.h"
#include "cuda/geometry.h"
#include "cuda/tiles.h"

namespace qonnx::cuda {

struct GemmJob {
  // Of a panel of the weights, and of a step.
  static constexpr int kChannels = 64, kDepth = 64;

  const uint8_t* x;
  Geometry geometry;
  // In bytes, so that the channels may come first or last.
  int64_t image_stride, pixel_stride, channel_stride;
  // `inputs` counts the channels of bytes that a panel of the weights reads.
  Divisor inputs, kernel_width, channel_tiles;
  // For each panel, the first of those. Null for a layer without groups.
  const uint32_t* first_inputs;
  // Whether each output channel has two columns: for the low and the high bytes of 16-bit codes.
  bool takes_words;
  // How many consecutive k are consecutive and aligned in `x`: 16, 8 or 1.
  int piece;
  uint32_t depth;
  // Weights too wide for int8 are a sum of several passes over the same k.
  Divisor steps_per_pass;
  int steps;
  // [panel][step][kChannels][kDepth], with zeros beyond the channels and the depth.
  const int8_t* weights;
  // 16 bytes of the input's zero point, which may have two bytes. A dynamic layer has them for each
  // of the 256.
  const uint8_t* padding;
  Epilogue epilogue;

  QONNX_INLINE const uint8_t* Padding() const {
    return epilogue.grid.zero ? padding + kChunkBytes * *epilogue.grid.zero : padding;
  }
};

template <typename Shape>
struct TiledGemmJob : GemmJob {};

template <typename Shape>
class KernelFor<TiledGemmJob<Shape>> {
  static constexpr int kPixels = Shape::kPixels, kChannels = Shape::kChannels;
  static constexpr int kDepth = GemmJob::kDepth, kSlices = Shape::kSlices, kStages = 3;
  // A warp's part of the tile, and how many instructions of 16 by 8 cover that.
  static constexpr int kWarpPixels = Shape::kWarpPixels, kWarpChannels = Shape::kWarpChannels;
  static constexpr int kDown = kWarpPixels / 16, kAcross = kWarpChannels / 8;
  static constexpr int kWarpsAcross = kChannels / kWarpChannels;
  static constexpr int kSliceThreads = kPixels / kWarpPixels * kWarpsAcross * kWarpLanes;
  // The sums of more channels would not fit at once.
  static constexpr int kFloatChannels = kChannels < 64 ? kChannels : 64;

  struct Stage {
    uint8_t x[kPixels * kDepth], weights[kChannels * kDepth];
  };

 public:
  static constexpr unsigned kThreads = kSlices * kSliceThreads;

  struct alignas(128) Memory {
    // The result, on its way from fragments to rows. The gaps avoid bank conflicts.
    struct Codes {
      uint8_t rows[kPixels][kChannels + kGroup];
      Shared tables;
    };
    union {
      Stage stages[kSlices][kStages];
      Codes codes;
      int32_t sums[kFloatChannels][kPixels + 1];
      int32_t of_slices[kSlices > 1 ? kSlices * kDown * kAcross * 4 : 1][kSliceThreads];
    };
  };

  // The driver keeps 1 KB for each block.
  static constexpr unsigned kFitting = kSharedBytes / (sizeof(Memory) + 1024);
  static constexpr unsigned kLeastResidentBlocks =
      kFitting < Shape::kMostResidentBlocks ? kFitting : Shape::kMostResidentBlocks;

  static QONNX_INLINE void Run(const GemmJob& job, const Thread& thread, Memory& memory) {
    const auto tile = job.channel_tiles.Divide(thread.block);
    const uint32_t first_pixel = tile.quotient * kPixels,
                   first_channel = tile.remainder * kChannels;
    const int slice = kSlices > 1 ? thread.in_block / kSliceThreads : 0;
    const int in_slice = thread.in_block - slice * kSliceThreads, warp = in_slice / kWarpLanes;
    const Warp place{in_slice % kWarpLanes, warp / kWarpsAcross * kWarpPixels,
                     warp % kWarpsAcross * kWarpChannels};
    const Loader loader(job, in_slice, first_pixel, first_channel);
    Stage* const stages = memory.stages[slice];

    // The slices take the steps in turns.
    Sums sums = {};
    QONNX_NOT_UNROLLED for (int turn = 1 - kStages; turn * kSlices < job.steps; ++turn) {
      if (turn >= 0) {
        AwaitCopies<kStages - 2>();
        // Now this turn's stage is whole, and no warp still reads the one that is loaded next.
        Barrier();
      }
      const int ahead = turn + kStages - 1;
      if (ahead * kSlices + slice < job.steps) {
        loader.Load(job, ahead * kSlices + slice, stages[ahead % kStages]);
      }
      CommitCopies();
      if (turn >= 0 && turn * kSlices + slice < job.steps) {
        Multiply(stages[turn % kStages], place, sums);
      }
    }

    // The result takes the place of the stages.
    Barrier();
    if constexpr (kSlices > 1) AddSlices(slice, in_slice, sums, memory);
    if (job.epilogue.float_bias) {
      QONNX_NOT_UNROLLED for (int first = 0; first < kChannels; first += kFloatChannels) {
        if (slice == 0 && unsigned(place.first_column - first) < kFloatChannels) {
          ForSums(place, [&](int i, int j, int value, Element at) {
            memory.sums[at.column - first][at.row] = sums[i][j][value];
          });
        }
        Barrier();
        StoreFloats(job, thread.in_block, first_pixel, first_channel + first, memory);
        Barrier();
      }
      return;
    }
    job.epilogue.ShareTables(thread.in_block, kThreads, memory.codes.tables);
    if (slice == 0) {
      ForSums(place, [&](int i, int j, int value, Element at) {
        memory.codes.rows[at.row][at.column] =
            job.epilogue.Requantize(sums[i][j][value], first_channel + at.column);
      });
    }
    Barrier();
    constexpr int kGroups = kChannels / kGroup;
    const int column = thread.in_block % kGroups * kGroup;
    if (first_channel + column >= job.epilogue.channels) return;
    QONNX_NOT_UNROLLED for (int row = thread.in_block / kGroups;
                            row < kPixels && first_pixel + row < job.geometry.pixels;
                            row += kThreads / kGroups) {
      job.epilogue.Finish(Group::Load(&memory.codes.rows[row][column]), first_pixel + row,
                          first_channel + column, memory.codes.tables);
    }
  }

 private:
  using Sums = int32_t[kDown][kAcross][4];
  static constexpr int kChunksPerRow = kDepth / kChunkBytes;
  static_assert(kChunksPerRow == 4, "Swizzled assumes it");

  struct Warp {
    int lane, first_row, first_column;
  };

  // Where a row keeps a chunk of 16 bytes, such that ldmatrix's eight rows share no bank.
  static QONNX_INLINE int Swizzled(int row, int chunk) {
    return row * kDepth + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
  }

  // A thread copies the same chunk of a few rows at every step.
  class Loader {
    static constexpr int kRowStep = kSliceThreads / kChunksPerRow, kRows = kPixels / kRowStep;

   public:
    QONNX_INLINE Loader(const GemmJob& job, int thread, uint32_t first_pixel,
                        uint32_t first_channel)
        : row_(thread / kChunksPerRow),
          chunk_(thread % kChunksPerRow),
          weights_(job.weights + PlaceOf(job, first_channel) + thread * kChunkBytes) {
      const uint32_t panel = first_channel / GemmJob::kChannels;
      // A tile of several panels never has groups, and has no register to spare.
      const bool has_groups = kChannels <= GemmJob::kChannels && job.first_inputs;
      const int64_t skipped = has_groups ? job.first_inputs[panel] * job.channel_stride : 0;
      QONNX_UNROLLED for (int i = 0; i < kRows; ++i) {
        // Rows past the end repeat the last pixel, and are never stored.
        const uint32_t pixel = first_pixel + row_ + i * kRowStep, last = job.geometry.pixels - 1;
        const Corner corner = job.geometry.CornerOf(pixel < last ? pixel : last);
        tops_[i] = corner.row, lefts_[i] = corner.column;
        starts_[i] =
            skipped + corner.image * job.image_stride + Offset(job, corner.row, corner.column);
      }
    }

    QONNX_INLINE void Load(const GemmJob& job, int step, Stage& stage) const {
      const uint32_t k = job.steps_per_pass.Divide(step).remainder * kDepth + chunk_ * kChunkBytes;
      uint8_t* to = stage.x + Swizzled(row_, chunk_);
      if (job.piece == 16) {
        CopyPiece<16>(job, k, to);
      } else if (job.piece == 8) {
        CopyPiece<8>(job, k, to), CopyPiece<8>(job, k + 8, to + 8);
      } else {
        QONNX_NOT_UNROLLED for (int at = 0; at < 16; at += 4) GatherWord(job, k + at, to + at);
      }
      const int8_t* from = weights_ + size_t(step) * kPanelBytes;
      QONNX_UNROLLED for (int row = 0; row < kChannels; row += kRowStep) {
        CopyAsync<16>(stage.weights + Swizzled(row_ + row, chunk_), from + PlaceOf(job, row));
      }
    }

   private:
    static_assert(kRowStep % 8 == 0, "all of a thread's rows must be swizzled alike");

    static constexpr int kPanelBytes = GemmJob::kChannels * kDepth;

    // Of a channel's weights for the first step.
    static QONNX_INLINE size_t PlaceOf(const GemmJob& job, uint32_t channel) {
      const size_t panel = channel / GemmJob::kChannels;
      return panel * job.steps * kPanelBytes + channel % GemmJob::kChannels * kDepth;
    }

    static QONNX_INLINE int64_t Offset(const GemmJob& job, int row, int column) {
      return (int64_t{row} * job.geometry.columns.input + column) * job.pixel_stride;
    }

    // Calls body(i, from) with where each of this thread's rows has its byte `k`.
    template <typename Body>
    QONNX_INLINE void ForRows(const GemmJob& job, uint32_t k, const uint8_t* padding,
                              Body body) const {
      const auto channel = job.inputs.Divide(k < job.depth ? k : 0);
      const auto tap = job.kernel_width.Divide(channel.quotient);
      const int down = tap.quotient * job.geometry.rows.dilation;
      const int across = tap.remainder * job.geometry.columns.dilation;
      const int64_t offset = Offset(job, down, across) + channel.remainder * job.channel_stride;
      QONNX_UNROLLED for (int i = 0; i < kRows; ++i) {
        const bool is_inside = k < job.depth && job.geometry.rows.Holds(tops_[i] + down) &&
                               job.geometry.columns.Holds(lefts_[i] + across);
        body(i, is_inside ? job.x + (starts_[i] + offset) : padding);
      }
    }

    template <int kBytes>
    QONNX_INLINE void CopyPiece(const GemmJob& job, uint32_t k, uint8_t* to) const {
      ForRows(job, k, job.Padding(), [&](int i, const uint8_t* from) {
        CopyAsync<kBytes>(to + i * kRowStep * kDepth, from);
      });
    }

    // For a stem's three planes, and any other layout.
    QONNX_INLINE void GatherWord(const GemmJob& job, uint32_t k, uint8_t* to) const {
      using Word = Chunk<uint8_t, 4>::Words;
      uint32_t words[kRows] = {};
      QONNX_UNROLLED for (int byte = 0; byte < 4; ++byte) {
        ForRows(job, k + byte, job.Padding() + byte % 2,
                [&](int i, const uint8_t* from) { words[i] |= uint32_t{*from} << 8 * byte; });
      }
      QONNX_UNROLLED for (int i = 0; i < kRows; ++i) {
        *reinterpret_cast<Word*>(to + i * kRowStep * kDepth) = Word{{words[i]}};
      }
    }

    int row_, chunk_;
    const int8_t* weights_;
    int tops_[kRows], lefts_[kRows];
    int64_t starts_[kRows];
  };

  static QONNX_INLINE void Multiply(const Stage& stage, const Warp& warp, Sums& sums) {
    const int lane = warp.lane;
    QONNX_UNROLLED for (int chunk = 0; chunk < kChunksPerRow; chunk += 2) {
      // One load gives a fragment of A, or two of B.
      uint32_t a[kDown][4], b[kAcross / 2][4];
      QONNX_UNROLLED for (int i = 0; i < kDown; ++i) {
        const int row = warp.first_row + 16 * i + lane % 16;
        LoadMatrices(a[i], stage.x + Swizzled(row, chunk + lane / 16));
      }
      QONNX_UNROLLED for (int j = 0; j < kAcross / 2; ++j) {
        const int row = warp.first_column + 16 * j + lane / 16 * 8 + lane % 8;
        LoadMatrices(b[j], stage.weights + Swizzled(row, chunk + lane / 8 % 2));
      }
      QONNX_UNROLLED for (int i = 0; i < kDown; ++i) {
        QONNX_UNROLLED for (int j = 0; j < kAcross; ++j) {
          Mma(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
      }
    }
  }

  // Leaves the sums of all slices in the first one's registers.
  static QONNX_INLINE void AddSlices(int slice, int thread, Sums& sums, Memory& memory) {
    const auto of_slice = [&](int own, int i, int j, int value) -> int32_t& {
      return memory.of_slices[((own * kDown + i) * kAcross + j) * 4 + value][thread];
    };
    ForSums({}, [&](int i, int j, int value, Element) {
      of_slice(slice, i, j, value) = sums[i][j][value];
    });
    Barrier();
    QONNX_NOT_UNROLLED for (int other = 1; slice == 0 && other < kSlices; ++other) {
      ForSums({}, [&](int i, int j, int value, Element) {
        sums[i][j][value] = uint32_t(sums[i][j][value]) + uint32_t(of_slice(other, i, j, value));
      });
    }
    Barrier();
  }

  // Calls body(i, j, value, at) for each of this thread's sums, with its place in the tile.
  template <typename Body>
  static QONNX_INLINE void ForSums(const Warp& warp, Body body) {
    QONNX_UNROLLED for (int i = 0; i < kDown; ++i) {
      QONNX_UNROLLED for (int j = 0; j < kAcross; ++j) {
        QONNX_UNROLLED for (int value = 0; value < 4; ++value) {
          const Element at = ElementOfC(warp.lane, value);
          body(i, j, value,
               Element{warp.first_row + 16 * i + at.row, warp.first_column + 8 * j + at.column});
        }
      }
    }
  }

  // Neighbouring threads write neighbouring values.
  static QONNX_INLINE void StoreFloats(const GemmJob& job, int thread, uint32_t first_pixel,
                                       uint32_t first_column, const Memory& memory) {
    const bool gives_pixels = job.epilogue.plane.value() == 1;
    QONNX_NOT_UNROLLED for (unsigned i = thread; i < kPixels * kFloatChannels; i += kThreads) {
      const unsigned row = gives_pixels ? i / kFloatChannels : i % kPixels;
      const unsigned column = gives_pixels ? i % kFloatChannels : i / kPixels;
      const uint32_t pixel = first_pixel + row;
      const uint32_t channel = (first_column + column) >> job.takes_words;
      if (pixel >= job.geometry.pixels || channel >= job.epilogue.channels) continue;
      if (job.takes_words && column % 2) continue;
      const uint32_t high = job.takes_words ? memory.sums[column + 1][row] : 0;
      job.epilogue.FinishFloat(memory.sums[column][row] + 256 * high, pixel, channel);
    }
  }
};

}  // namespace qonnx::cuda
