#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

#ifdef QONNX_AVXVNNI
#include <cpuid.h>
#endif

namespace qonnx::cpu {
namespace {

#ifdef QONNX_AVXVNNI
// Few compilers' builtin knows this one. A virtual machine takes long to answer, so ask once.
bool HasAvxVnni() {
  static const bool has = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  }();
  return has;
}
#endif

// Slowest first. The builtin also checks that the operating system saves the registers.
std::vector<Kernels> RunnableKernels() {
  std::vector<Kernels> sets{PortableKernels()};
#ifdef QONNX_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(Avx2Kernels());
#ifdef QONNX_AVXVNNI
    if (HasAvxVnni()) sets.push_back(AvxVnniKernels());
#endif
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back(Avx512Kernels());
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back(Avx512VnniKernels());
    if (__builtin_cpu_supports("avx512vbmi")) {
      sets.push_back(Kernels(sets.back()));
      sets.back().name = "avx512vbmi";
      sets.back().table = Avx512VbmiTable;
    }
  }
#elif defined(__aarch64__)
  sets.push_back(NeonKernels());
#endif
  return sets;
}

}  // namespace

Kernels SelectKernels() {
  const std::vector<Kernels> sets = RunnableKernels();
  const char* forced = std::getenv("QONNX_ISA");
  if (forced == nullptr || *forced == '\0') return sets.back();
  std::string names;
  for (const Kernels& set : sets) {
    if (std::string(forced) == set.name) return set;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("QONNX_ISA is '" + std::string(forced) +
                              "', which this CPU cannot run. Unset it, or use one of: " + names);
}

}  // namespace qonnx::cpu
