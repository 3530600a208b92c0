// A table of 256 bytes on AVX2, whose shuffle looks up only 16.
#include <immintrin.h>

#include <cstring>

#include "arithmetic.h"
#include "cpu/isa/instruction_set.h"

namespace qonnx::cpu {
namespace {

__m256i Bytes(int value) { return _mm256_set1_epi8(static_cast<char>(value)); }

__m256i Row(const uint8_t* entries) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(entries)));
}

// Gates and clipped quantizers are constant up to code `first`, and from code `last` on.
struct Span {
  int first = 0, last = 0;

  explicit Span(const uint8_t* table) {
    // A bit for each of 32 entries that is not `value`.
    const auto others = [&](int at, uint8_t value) {
      const __m256i entries = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(table + at));
      return ~static_cast<unsigned>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(entries, Bytes(value))));
    };
    int low = 0, high = 224;
    while (low < 256 && !others(low, table[0])) low += 32;
    if (low == 256) return;
    while (!others(high, table[255])) high -= 32;
    first = low + __builtin_ctz(others(low, table[0])) - 1;
    last = high + 32 - __builtin_clz(others(high, table[255]));
  }
  int RowPairs() const { return (last - first) / 32 + 1; }
};

// Any table. A shuffle gives 0 where its index is negative, so lowering the index by 16 a row
// leaves rows 0 to r switched on for a code in row r. Each row is stored XORed with the one
// before, so that their XOR is row r. The two halves of the span share one index.
class RowByRow {
 public:
  RowByRow(const uint8_t* table, Span span) : span_(span), rows_(span.RowPairs()) {
    // The rows are to end inside the table.
    if (span_.first > 256 - 32 * rows_) span_.first = 256 - 32 * rows_;
    const auto row = [&](int r) { return Row(table + span_.first + 16 * r); };
    for (int r = 0; r < rows_; ++r) {
      lower_[r] = r ? row(r) ^ row(r - 1) : row(0);
      upper_[r] = r ? row(rows_ + r) ^ row(rows_ + r - 1) : row(rows_);
    }
  }

  template <int kVectors>
  QONNX_INLINE void LookUp(const __m256i_u* x, __m256i_u* y) const {
    __m256i index[kVectors], is_lower[kVectors], lower[kVectors], upper[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const __m256i clamped = _mm256_min_epu8(x[v], Bytes(span_.last));
      const __m256i code = _mm256_subs_epu8(clamped, Bytes(span_.first));
      index[v] = _mm256_min_epu8(code, _mm256_sub_epi8(code, Bytes(16 * rows_)));
      is_lower[v] = _mm256_cmpeq_epi8(index[v], code);
      lower[v] = _mm256_shuffle_epi8(lower_[0], index[v]);
      upper[v] = _mm256_shuffle_epi8(upper_[0], index[v]);
    }
#pragma GCC unroll 1
    for (int r = 1; r < rows_; ++r) {
      for (int v = 0; v < kVectors; ++v) {
        index[v] = _mm256_sub_epi8(index[v], Bytes(16));
        lower[v] ^= _mm256_shuffle_epi8(lower_[r], index[v]);
        upper[v] ^= _mm256_shuffle_epi8(upper_[r], index[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) y[v] = _mm256_blendv_epi8(upper[v], lower[v], is_lower[v]);
  }

 private:
  Span span_;
  int rows_;
  __m256i lower_[8], upper_[8];
};

// A rounded straight line, as hard sigmoid and requantization give, in a third of the shuffles:
// inside the span, table[16 * row + column] = by_row[row] + by_column[column] - (0 or 1).
class Ramp {
 public:
  // Whether the table has that form, exactly.
  bool Fit(const uint8_t* table, Span span) {
    int by_row[16] = {}, by_column[16];
    for (int& value : by_column) value = 512;
    for (int& value : by_row) value = -1024;
    // Rows only rise and columns only fall, so this settles if any solution exists.
    bool settled = false;
    for (int round = 0; round < kRounds && !settled; ++round) {
      settled = true;
      for (int code = span.first + 1; code < span.last; ++code) {
        const int least = table[code] - by_column[code % 16];
        if (by_row[code / 16] < least) by_row[code / 16] = least, settled = false;
      }
      for (int code = span.first + 1; code < span.last; ++code) {
        const int most = table[code] + 1 - by_row[code / 16];
        if (by_column[code % 16] > most) by_column[code % 16] = most, settled = false;
      }
    }
    if (!settled) return false;

    uint8_t rows[16], columns[16], exact[2][16] = {};
    for (int i = 0; i < 16; ++i) {
      rows[i] = static_cast<uint8_t>(by_row[i]);
      columns[i] = static_cast<uint8_t>(by_column[i]);
    }
    for (int code = span.first + 1; code < span.last; ++code) {
      const bool is_exact = table[code] == by_row[code / 16] + by_column[code % 16];
      exact[code / 8 % 2][code / 16] |= is_exact << code % 8;
    }
    rows_ = Row(rows), columns_ = Row(columns), left_ = Row(exact[0]), right_ = Row(exact[1]);
    first_ = Bytes(span.first ^ 0x80), last_ = Bytes(span.last ^ 0x80);
    below_ = Bytes(table[0]), above_ = Bytes(table[255]);
    return true;
  }

  template <int kVectors>
  QONNX_INLINE void LookUp(const __m256i_u* x, __m256i_u* y) const {
    static_assert(kVectors == 1);
    const __m256i code = *x;
    const __m256i column = code & Bytes(15), row = _mm256_srli_epi16(code, 4) & Bytes(15);
    const __m256i bits =
        _mm256_blendv_epi8(_mm256_shuffle_epi8(left_, row), _mm256_shuffle_epi8(right_, row),
                           _mm256_slli_epi16(code, 4));
    const __m256i bit = _mm256_shuffle_epi8(_mm256_set1_epi64x(0x8040201008040201), column);
    __m256i value =
        _mm256_add_epi8(_mm256_shuffle_epi8(rows_, row), _mm256_shuffle_epi8(columns_, column));
    value = _mm256_add_epi8(value, _mm256_cmpeq_epi8(bits & bit, _mm256_setzero_si256()));
    const __m256i ordered = code ^ Bytes(0x80);  // There are only signed comparisons.
    value = _mm256_blendv_epi8(below_, value, _mm256_cmpgt_epi8(ordered, first_));
    *y = _mm256_blendv_epi8(above_, value, _mm256_cmpgt_epi8(last_, ordered));
  }

 private:
  static constexpr int kRounds = 6;
  __m256i_u rows_, columns_, left_, right_, first_, last_, below_, above_;
};

// Or null. A large tensor comes in many blocks, and trying takes as long as a quarter of one.
const Ramp* RampOf(const uint8_t* table, Span span) {
  thread_local struct {
    uint8_t table[256];
    Ramp ramp;
    bool fits;
  } last;
  if (std::memcmp(last.table, table, sizeof last.table) != 0) {
    std::memcpy(last.table, table, sizeof last.table);
    last.fits = last.ramp.Fit(table, span);
  }
  return last.fits ? &last.ramp : nullptr;
}

// By value: a local copy cannot alias `y`, and so stays in registers.
template <int kVectors, typename Method>
size_t Apply(const Method method, const uint8_t* x, uint8_t* y, size_t count) {
  const auto *from = reinterpret_cast<const __m256i_u*>(x), *const end = from + count / 32;
  auto* to = reinterpret_cast<__m256i_u*>(y);
  for (; end - from >= kVectors; from += kVectors, to += kVectors) {
    // The CPU's own prefetcher stops at each page.
    constexpr uintptr_t kAhead = 1 << 10;
    for (uintptr_t at = kAhead; at < kAhead + 32 * kVectors; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + at));
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(to) + at));
    }
    method.template LookUp<kVectors>(from, to);
  }
  while (from != end) method.template LookUp<1>(from++, to++);
  return count / 32 * 32;
}

}  // namespace

void Avx2Table(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  // Below these, fitting a ramp costs more than it saves.
  constexpr size_t kLeastCount = 32 << 10;
  constexpr int kLeastRowPairs = 3;
  const Span span(table);
  const bool is_worth_trying = count >= kLeastCount && span.RowPairs() >= kLeastRowPairs;
  const Ramp* ramp = is_worth_trying ? RampOf(table, span) : nullptr;
  // Three vectors are as many as the 16 registers hold.
  size_t i = ramp ? Apply<1>(*ramp, x, y, count) : Apply<3>(RowByRow(table, span), x, y, count);
  for (; i < count; ++i) y[i] = table[x[i]];
}

}  // namespace qonnx::cpu
