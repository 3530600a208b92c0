// Which dot products of bytes this Arm CPU has. Only the operating system can tell.
#pragma once

#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "cpu/isa/instruction_set.h"

namespace qonnx::cpu {

inline ArmDots ReadArmDots() {
#if defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which old C libraries do not define.
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  const bool dot = false, i8mm = false;
#endif
  return !dot ? ArmDots::kNone : i8mm ? ArmDots::kI8mm : ArmDots::kDot;
}

}  // namespace qonnx::cpu
