// For a family's microkernels.cc: `TargetIsa` holds the vector primitives of the target that this
// file is being compiled for. portable.h defines what each primitive does.
//
// Each Isa is in an unnamed namespace, so whatever is instantiated with it stays in this file.
// Use no standard container beside it: the linker could hand its code, built for one instruction
// set, to another.
#pragma once

#include "cpu/isa/instruction_set.h"

#if defined(QONNX_COMPILE_AVX512) || defined(QONNX_COMPILE_AVX512VNNI)
#include "cpu/isa/avx512.h"
#elif defined(QONNX_COMPILE_AVX2) || defined(QONNX_COMPILE_AVXVNNI)
#include "cpu/isa/avx2.h"
#elif defined(QONNX_COMPILE_NEON)
#include "cpu/isa/neon.h"
#else
#include "cpu/isa/portable.h"
#endif

namespace qonnx::cpu {

#if defined(QONNX_COMPILE_AVX512VNNI)
using TargetIsa = Avx512<true>;
#elif defined(QONNX_COMPILE_AVX512)
using TargetIsa = Avx512<false>;
#elif defined(QONNX_COMPILE_AVXVNNI)
using TargetIsa = Avx2<true>;
#elif defined(QONNX_COMPILE_AVX2)
using TargetIsa = Avx2<false>;
#elif defined(QONNX_COMPILE_NEON)
using TargetIsa = Neon;
#else
using TargetIsa = Portable;
#endif

constexpr Target kCompiledTarget = TargetIsa::kTarget;

}  // namespace qonnx::cpu
