// The pooling microkernels of one instruction set. Each runs on one thread.
#pragma once

#include "jobs/pooling.h"

namespace qonnx::cpu {

// One row of the result, from the image at `x`.
using PoolRow = void(const WindowPoolJob&, const uint8_t* x, size_t row, uint8_t* y);

struct PoolingConfig {
  PoolRow* maximum;
  PoolRow* average;
};

}  // namespace qonnx::cpu
