#pragma once

#include "cpu/kernels.h"

namespace qonnx::cpu {

TableLoop Avx2Table;

}  // namespace qonnx::cpu
