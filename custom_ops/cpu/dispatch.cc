#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace qonnx::cpu {
namespace {

// Slowest first. The builtin also checks that the operating system saves the registers.
std::vector<Kernels> RunnableKernels() {
  std::vector<Kernels> sets{PortableKernels()};
#ifdef QONNX_X86
  if (__builtin_cpu_supports("avx2")) sets.push_back(Avx2Kernels());
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back(Avx512Kernels());
    if (__builtin_cpu_supports("avx512vbmi")) sets.push_back(Avx512VbmiKernels());
  }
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
