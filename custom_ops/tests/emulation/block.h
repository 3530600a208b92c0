// Runs the threads of one CUDA block on the host, and provides cuda/primitives.h to them.
#pragma once

#include <functional>

namespace qonnx::cuda::emulated {

// Calls body(thread) for each thread, as a fiber. A warp runs as far as the next barrier before
// another starts, and an asynchronous copy arrives as late as it may, so a missing barrier or wait
// gives a wrong result. What a GPU forbids, or runs slowly through bank conflicts, aborts.
void RunBlock(unsigned threads, bool last_warp_first, const std::function<void(unsigned)>& body);

}  // namespace qonnx::cuda::emulated
