// What the rest of the library knows of CUDA. A build links launch.cu, absent.cc or an emulation.
#pragma once

#include <string>

#include "abi/op.h"

namespace qonnx::cuda {

void AddOps(Ops& ops);

// Why no kernel can run on that GPU, or nothing if they can.
std::string Obstacle(int device);

// For the calling thread. It is -1 without a GPU.
int CurrentDevice();
void SetCurrentDevice(int device);

}  // namespace qonnx::cuda
