// What this x86 CPU can run. __builtin_cpu_supports would need the compiler's own library, which
// does not link into a cross-compiled wheel, and knows AVX-VNNI only in recent compilers.
#pragma once

#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace qonnx::cpu {

struct X86Features {
  bool avx2 = false;  // With FMA and F16C.
  bool avx_vnni = false;
  bool avx512 = false;  // F, BW and VL.
  bool avx512_vnni = false;
  bool avx512_vbmi = false;
  bool amx = false;  // Tiles of bytes, beside AVX-512 VNNI.
};

// Linux makes room for the tiles in a signal's frame only in a process that has asked for it.
inline bool RequestTiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

inline X86Features ReadX86Features() {
  const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  X86Features features;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
      !has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
    return features;
  }
  // The operating system has to save the registers: XMM and YMM, and for AVX-512 masks and ZMM too.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  if (!has(saved, kYmmState) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return features;

  features.avx2 = has(ebx, bit_AVX2);
  features.avx512 = has(saved, kZmmState) && has(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
  features.avx512_vnni = features.avx512 && has(ecx, bit_AVX512VNNI);
  features.avx512_vbmi = features.avx512 && has(ecx, bit_AVX512VBMI);
  constexpr unsigned kTileState = 3 << 17, kAmxTileAndInt8 = 3 << 24;
  features.amx =
      features.avx512_vnni && has(saved, kTileState) && has(edx, kAmxTileAndInt8) && RequestTiles();
  constexpr unsigned kAvxVnni = 1 << 4;
  features.avx_vnni = features.avx2 && eax >= 1 &&
                      __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has(eax, kAvxVnni);
  return features;
}

}  // namespace qonnx::cpu
