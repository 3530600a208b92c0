// What this CPU can run, and how a kernel family gets the configuration that suits it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace qonnx::cpu {

// Each family's microkernels.cc is compiled once for each target of this architecture.
enum class Target { kPortable, kNeon, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni };

// y[i] = table[x[i]], for a table of 256 bytes. It has no common form across instruction sets.
using TableLoop = void(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table);
TableLoop PortableTable, NeonTable, Avx2Table, Avx512Table, Avx512VbmiTable;

// NEON's optional dot products of bytes. A CPU with the second also has the first.
enum class ArmDots { kNone, kDot, kI8mm };

struct InstructionSet {
  const char* name;
  Target target;
  TableLoop* table;
  // Whether the kernels that replace onnxruntime's own have been measured to be better.
  bool is_tuned;
  ArmDots arm_dots = ArmDots::kNone;
  bool has_amx = false;

  bool HasVnni() const { return target == Target::kAvxVnni || target == Target::kAvx512Vnni; }
};

// Slowest first.
std::vector<InstructionSet> RunnableInstructionSets();

// The best one for this CPU, or the one that the environment variable QONNX_ISA names.
// Throws if that one is unknown or cannot run here.
InstructionSet SelectInstructionSet();

// A family's microkernels.cc defines this for its Config and for kCompiledTarget (see target.h).
template <typename Config, Target kTarget>
Config ConfigFor();

template <typename Config>
Config SelectConfig() {
  switch (SelectInstructionSet().target) {
#ifdef QONNX_TARGET_NEON
    case Target::kNeon:
      return ConfigFor<Config, Target::kNeon>();
#endif
#ifdef QONNX_TARGET_AVX2
    case Target::kAvx2:
      return ConfigFor<Config, Target::kAvx2>();
#endif
#ifdef QONNX_TARGET_AVXVNNI
    case Target::kAvxVnni:
      return ConfigFor<Config, Target::kAvxVnni>();
#endif
#ifdef QONNX_TARGET_AVX512
    case Target::kAvx512:
      return ConfigFor<Config, Target::kAvx512>();
    case Target::kAvx512Vnni:
      return ConfigFor<Config, Target::kAvx512Vnni>();
#endif
    default:
      return ConfigFor<Config, Target::kPortable>();
  }
}

}  // namespace qonnx::cpu
