// Prints how many 8-bit multiply-adds a second one x86 core can do, with nothing else to do.
#include <algorithm>
#include <chrono>
#include <cstdio>

#ifdef __AVX512BW__
#define V "%zmm"
constexpr int kBytes = 64;
#else
#define V "%ymm"
constexpr int kBytes = 32;
#endif

#if defined(__AVX512VNNI__)
#define STEP "vpdpbusd " V "3, " V "3, " V "\\sum"
#elif defined(__AVXVNNI__)
#define STEP "{vex} vpdpbusd " V "3, " V "3, " V "\\sum"
#else
#define STEP                                                                              \
  "vpmaddubsw " V "3, " V "3, " V "2; vpmaddwd " V "3, " V "2, " V "2; vpaddd " V "2, " V \
  "\\sum, " V "\\sum"
#endif

int main() {
  constexpr int kSums = 12, kRounds = 1 << 20;
  double best = 0;
  for (int attempt = 0; attempt < 30; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    // Nothing else here keeps a vector in a register.
    for (int round = 0; round < kRounds; ++round)
      asm volatile(".irp sum,4,5,6,7,8,9,10,11,12,13,14,15\n" STEP "\n.endr");
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, double{kSums} * kRounds * kBytes / time.count());
  }
  std::printf("%g\n", best);
}
