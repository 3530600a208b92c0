// Prints how many 8-bit multiply-adds a second one x86 core can do, with nothing else to do.
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#ifdef __AVX512BW__
using Vector = __m512i;
#else
using Vector = __m256i;
#endif

#if defined(__AVX512VNNI__)
#define STEP "vpdpbusd %2, %2, %0"
#elif defined(__AVXVNNI__)
#define STEP "%{vex%} vpdpbusd %2, %2, %0"
#else
#define STEP "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
#endif

int main() {
  constexpr int kSums = 12, kRounds = 1 << 20;
  double best = 0;
  for (int attempt = 0; attempt < 30; ++attempt) {
    Vector sums[kSums] = {}, codes = Vector{} + 0x0102030405060708, scratch;
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) asm volatile(STEP : "+x"(sum), "=&x"(scratch) : "x"(codes));
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, double{kSums} * kRounds * sizeof(Vector) / time.count());
  }
  std::printf("%g\n", best);
}
