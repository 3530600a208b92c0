#include "cpu/isa/instruction_set.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef QONNX_TARGET_NEON
#include "cpu/isa/arm_features.h"
#endif
#ifdef QONNX_TARGET_AVX2
#include "cpu/isa/x86_features.h"
#endif

namespace qonnx::cpu {

void PortableTable(const uint8_t* x, uint8_t* y, size_t count, const uint8_t* table) {
  for (size_t i = 0; i < count; ++i) y[i] = table[x[i]];
}

std::vector<InstructionSet> RunnableInstructionSets() {
  // Plain C++ loses to onnxruntime's assembly, and plain NEON has not been measured against it.
  std::vector<InstructionSet> sets{{"portable", Target::kPortable, PortableTable, false}};
#ifdef QONNX_EMULATE_AMX
  sets.insert(sets.begin(), {"emulatedamx", Target::kPortable, PortableTable, false, {}, true});
#endif
#ifdef QONNX_TARGET_NEON
  sets.push_back({"neon", Target::kNeon, NeonTable, false});
  static const ArmDots dots = ReadArmDots();
  if (dots >= ArmDots::kDot) {
    sets.push_back({"neondot", Target::kNeon, NeonTable, true, ArmDots::kDot});
  }
  if (dots >= ArmDots::kI8mm) {
    sets.push_back({"neoni8mm", Target::kNeon, NeonTable, true, ArmDots::kI8mm});
  }
#endif
#ifdef QONNX_TARGET_AVX2
  // CPUID is slow in a virtual machine, so ask once.
  static const X86Features x86 = ReadX86Features();
  if (x86.avx2) {
    sets.push_back({"avx2", Target::kAvx2, Avx2Table, true});
#ifdef QONNX_TARGET_AVXVNNI
    if (x86.avx_vnni) sets.push_back({"avxvnni", Target::kAvxVnni, Avx2Table, true});
#endif
  }
#endif
#ifdef QONNX_TARGET_AVX512
  if (x86.avx512) {
    sets.push_back({"avx512", Target::kAvx512, Avx512Table, true});
    if (x86.avx512_vnni) {
      sets.push_back({"avx512vnni", Target::kAvx512Vnni, Avx512Table, true});
    }
    // It speeds up the table alone.
    if (x86.avx512_vbmi) {
      sets.push_back({"avx512vbmi", sets.back().target, Avx512VbmiTable, true});
    }
#ifdef QONNX_ASSEMBLES_AMX
    if (x86.amx) sets.push_back({"amx", Target::kAvx512Vnni, sets.back().table, true, {}, true});
#endif
  }
#endif
  return sets;
}

InstructionSet SelectInstructionSet() {
  const std::vector<InstructionSet> sets = RunnableInstructionSets();
  const char* forced = std::getenv("QONNX_ISA");
  if (forced == nullptr || *forced == '\0') return sets.back();
  std::string names;
  for (const InstructionSet& set : sets) {
    if (std::string(forced) == set.name) return set;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("QONNX_ISA is '" + std::string(forced) +
                              "', which this CPU cannot run. Unset it, or use one of: " + names);
}

}  // namespace qonnx::cpu
