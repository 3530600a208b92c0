// A tile for x86 without VNNI, where widening each product to 32 bits costs as much as making it.
//
// Most activations lie near their zero point, so many products fit one 16-bit sum. Packing cuts the
// depth into runs in which, for each row and each half of a quad, sum(|x - zero|) * radius fits
// int16. That bounds the true sum whatever the weights are, so wrapping round on the way does no
// harm. A quad with a value that is too large for this is an outlier, and is multiplied in 32 bits.
#pragma once

#include "cpu/gemm/tile.h"

namespace qonnx::cpu {
namespace {

// A template, so that other instruction sets never compile it.
template <typename On>
class NarrowTile {
  // A quad for each row, and two to spare.
  typedef uint32_t Column __attribute__((vector_size(32)));
  typedef int16_t Halves __attribute__((vector_size(32)));
  typedef uint16_t Unsigned __attribute__((vector_size(32)));
  static constexpr size_t kColumnBytes = 4 * kNarrowRows;

  struct Run {
    // For each row, what takes the radius out of the stored weights again.
    uint32_t start[7];
    // Where it ends among the columns, in bytes. The last run has all that are left.
    uint32_t end;
  };
  struct Outlier {
    // For each row, x - zero as 16-bit values.
    uint32_t even[8], odd[7];
    uint32_t quad;
  };

  struct Header {
    uint32_t outliers;
    int32_t radius;
  };

  // The header, a column of `x - zero` for each quad, the runs and the outliers.
  static constexpr size_t kColumnsAt = 64;
  static size_t RunsAt(size_t quads) { return kColumnsAt + (quads * kColumnBytes / 64 + 2) * 64; }
  static size_t OutliersAt(size_t quads) { return RunsAt(quads) + (quads / 4 + 1) * 64; }

 public:
  static size_t Size(size_t quads) { return OutliersAt(quads) + quads * sizeof(Outlier); }

  static void Pack(const NarrowRows& rows, uint8_t* tile) {
    const NarrowRows x = rows;  // A local copy cannot alias the tile.
    const Halves zero = Repeated(x.zero), radius = Repeated(x.radius);
    // Two quads then always fit a run, and no pair of products saturates.
    const int largest_sum = static_cast<int>(Least(INT16_MAX / x.radius, 30000));
    const Halves run_limit = Repeated(largest_sum), pair_limit = Repeated(largest_sum / 2);
    const uint8_t* from[kNarrowRows];
    for (size_t r = 0; r < kNarrowRows; ++r) from[r] = x.x + Least(r, x.rows - 1) * x.depth;

    Run* run = reinterpret_cast<Run*>(tile + RunsAt(x.steps));
    Outlier* const outliers = reinterpret_cast<Outlier*>(tile + OutliersAt(x.steps));
    uint32_t outlier_count = 0;
    Halves run_sum{}, run_size{};
    const auto end_run = [&](size_t quad) QONNX_LAMBDA {
      StoreWhole(run, -(As<Unsigned>(run_sum) * As<Unsigned>(radius)));
      run++->end = static_cast<uint32_t>(quad * kColumnBytes);
      run_sum = run_size = Halves{};
    };

    uint8_t padded[kNarrowRows][8];
    for (size_t quad = 0, k = 0; quad < x.steps; quad += 2, k += 8) {
      if (k + 8 > x.depth) {
        std::memset(padded, x.zero, sizeof padded);
        for (size_t r = 0; r < kNarrowRows; ++r) {
          std::memcpy(padded[r], from[r] + k, x.depth - k);
          from[r] = padded[r];
        }
        k = 0;
      }
      Column columns[2];
      Transpose(from, k, columns);
      Halves even[2], odd[2], sizes[2], is_outlier[2];
      QONNX_UNROLLED for (size_t i = 0; i < 2; ++i) {
        even[i] = (As<Halves>(columns[i]) & 255) - zero;
        odd[i] = As<Halves>(As<Unsigned>(columns[i]) >> 8) - zero;
        const Halves a = even[i] < 0 ? -even[i] : even[i], b = odd[i] < 0 ? -odd[i] : odd[i];
        sizes[i] = a + b;
        is_outlier[i] = (sizes[i] > pair_limit) | ((a | b) > 127);
      }
      if (Any(is_outlier[0] | is_outlier[1] | (run_size + sizes[0] + sizes[1] > run_limit))) {
        QONNX_UNROLLED for (size_t i = 0; i < 2; ++i) {
          if (!Any(is_outlier[i])) continue;
          Outlier* outlier = outliers + outlier_count++;
          StoreWhole(outlier, even[i]);
          StoreWhole(reinterpret_cast<uint8_t*>(outlier) + sizeof(Halves), odd[i]);
          outlier->quad = static_cast<uint32_t>(quad + i);
          even[i] = odd[i] = sizes[i] = Halves{};
        }
        if (Any(run_size + sizes[0] + sizes[1] > run_limit)) end_run(quad);
      }
      QONNX_UNROLLED for (size_t i = 0; i < 2; ++i) {
        run_size += sizes[i];
        run_sum += even[i] + odd[i];
        const Unsigned bytes = (As<Unsigned>(even[i]) & 255) | As<Unsigned>(odd[i]) << 8;
        StoreWhole(tile + kColumnsAt + (quad + i) * kColumnBytes, bytes);
      }
    }
    end_run(x.steps);
    StoreWhole(tile, Header{outlier_count, x.radius});
  }

  static void Multiply(const GemmBlock& block) {
    const size_t rows = block.rows.count, quads = block.rows.run_bytes / 4;
    WeightStream stream = StreamOf(block, kNarrowRows, 2 * kPanelVectors, quads * kQuadBytes);
    const uint8_t* tile = block.rows.first;
    for (size_t first = 0; first < rows; first += kNarrowRows, tile += block.rows.step) {
      WithConstant<kNarrowRows>(rows - first, [&](auto count) QONNX_LAMBDA {
        Sum<decltype(count)::value>(tile, quads, stream, block.results.sums + first * kPanel);
      });
      stream.ahead += quads / 2 * stream.ahead_step;
    }
  }

 private:
  template <size_t kRows>
  __attribute__((noinline)) static void Sum(const uint8_t* tile, size_t quads, WeightStream stream,
                                            int32_t* result) {
    const auto* weights = reinterpret_cast<const uint8_t*>(stream.next);
    SumOutliers<kRows>(tile, quads, weights, result);
    const uint8_t *const columns = tile + kColumnsAt, *const last = columns + quads * kColumnBytes;
    const uint8_t* x = columns;
    for (auto* run = reinterpret_cast<const Run*>(tile + RunsAt(quads)); x != last; ++run) {
      I sums[kRows][kPanelVectors];
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = RepeatQuad(run->start + r);
        }
      }
      const uint8_t* const end = columns + run->end;
      do {
        stream.Fetch<kRows>(2 * kPanelVectors);
        QONNX_UNROLLED for (size_t quad = 0; quad < 2; ++quad) {
          I w[kPanelVectors];
          QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
            w[v] = Whole<I>(weights + v * sizeof(I));
          }
          QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
            const I codes = RepeatQuad(x + 4 * r);
            QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
              sums[r][v] = On::AddBytePairs(sums[r][v], w[v], codes);
            }
          }
          x += kColumnBytes;
          weights += kQuadBytes;
        }
      } while (x != end);
      // GCC would keep the totals in registers, which it then has to spill.
      asm volatile("" ::: "memory");
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
          int32_t* total = result + r * kPanel + v * kWidth;
          StoreWhole(total, On::AddPairs(Whole<I>(total), sums[r][v], On::Repeat(0x00010001)));
        }
      }
    }
  }

  static QONNX_INLINE Halves Repeated(int value) { return Halves{} + static_cast<int16_t>(value); }

  static QONNX_INLINE bool Any(Halves flags) {
    typedef uint64_t Two __attribute__((vector_size(16)));
    typedef uint64_t Four __attribute__((vector_size(32)));
    const Four all = As<Four>(flags);
    const Two either = Two{all[0], all[1]} | Two{all[2], all[3]};
    return either[0] | either[1];
  }

  // Two quads of each row, to two columns. The spare places repeat rows.
  static QONNX_INLINE void Transpose(const uint8_t* const* rows, size_t k, Column* columns) {
    typedef uint64_t Four __attribute__((vector_size(32)));
    const auto both = [&](size_t r) QONNX_LAMBDA { return Whole<uint64_t>(rows[r] + k); };
    const auto a = As<Column>(Four{both(0), both(1), both(4), both(5)});
    const auto b = As<Column>(Four{both(2), both(3), both(2), both(3)});
    columns[0] = Column{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]};
    columns[1] = Column{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
  }

  template <size_t kRows>
  static QONNX_INLINE void SumOutliers(const uint8_t* tile, size_t quads, const uint8_t* weights,
                                       int32_t* result) {
    const auto* first = reinterpret_cast<const Outlier*>(tile + OutliersAt(quads));
    const Outlier* const last = first + Whole<Header>(tile).outliers;
    const auto radius = static_cast<int16_t>(Whole<Header>(tile).radius);
    QONNX_UNROLLED for (size_t v = 0; v < kPanelVectors; ++v) {
      I sums[kRows];
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) sums[r] = On::Repeat(0);
      for (const Outlier* x = first; x != last; ++x) {
        const I stored = Whole<I>(weights + x->quad * kQuadBytes + v * sizeof(I));
        const I even = As<I>(As<Shorts>(On::EvenBytes(stored)) - radius);
        const I odd = As<I>(As<Shorts>(On::OddBytes(stored)) - radius);
        QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
          sums[r] = On::AddPairs(sums[r], even, RepeatQuad(x->even + r));
          sums[r] = On::AddPairs(sums[r], odd, RepeatQuad(x->odd + r));
        }
      }
      QONNX_UNROLLED for (size_t r = 0; r < kRows; ++r) {
        StoreWhole(result + r * kPanel + v * kWidth, sums[r]);
      }
    }
  }
};

}  // namespace
}  // namespace qonnx::cpu
