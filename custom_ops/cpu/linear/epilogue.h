// What follows a product, on a tile that is still in the cache.
#pragma once

#include "cpu/gemm/tile.h"
#include "cpu/isa/gelu.h"
#include "cpu/linear/config.h"
#include "cpu/linear/quantize.h"

namespace qonnx::cpu {
namespace {

// `products` has a whole panel for each row, and is overwritten. Each step is a loop of its own,
// since short iterations overlap better.
__attribute__((noinline)) void Finish(const Epilogue& epilogue, float* products, size_t first,
                                      size_t rows) {
  const Epilogue e = epilogue;  // A local copy cannot alias the result.
  const auto each = [&](auto body) QONNX_LAMBDA {
    ForVectors(e.channels, [&](size_t c, size_t count) QONNX_LAMBDA {
      const F bias = Whole<F>(e.bias + c);
      for (size_t r = 0; r < rows; ++r) {
        body(products + r * kPanel + c, bias, (first + r) * e.stride + c, c, count);
      }
    });
  };
  if (e.result == Result::kSums) {
    return each([&](float* sums, F, size_t at, size_t, size_t count) QONNX_LAMBDA {
      Isa::StoreBytes(static_cast<uint8_t*>(e.y) + 4 * at, Whole<I>(sums), 4 * count);
    });
  }
  const bool is_activated = e.activation != Activation::kNone;
  if (e.activation == Activation::kRelu) {
    each([](float* x, F bias, size_t, size_t, size_t)
             QONNX_LAMBDA { StoreWhole(x, Max(F(0.0f), Whole<F>(x) + bias)); });
  } else if (is_activated) {
    float tail[9];
    std::memcpy(tail, kGeluTails[e.activation == Activation::kTanhGelu], sizeof tail);
    each([&](float* x, F bias, size_t, size_t, size_t)
             QONNX_LAMBDA { StoreWhole(x, Gelu(Whole<F>(x) + bias, tail)); });
  }
  const auto value = [&](const float* x, F bias, size_t at, size_t count) QONNX_LAMBDA {
    const F y = is_activated ? Whole<F>(x) : Whole<F>(x) + bias;
    return e.residual ? y + Isa::Load(e.residual + at, count) : y;
  };
  if (e.result == Result::kFloats) {
    return each([&](float* x, F bias, size_t at, size_t, size_t count) QONNX_LAMBDA {
      Isa::Store(static_cast<float*>(e.y) + at, value(x, bias, at, count), count);
    });
  }
  const Quantize quantize(e.quantizer);
  each([&](float* x, F bias, size_t at, size_t c, size_t count) QONNX_LAMBDA {
    quantize.Store(static_cast<uint8_t*>(e.y) + at, value(x, bias, at, count), c, count);
  });
}

// A panel's rows lie too far apart for the CPU to fetch them ahead by itself.
QONNX_INLINE void PrefetchRows(const Epilogue& e, size_t first, size_t rows) {
  const size_t element = e.result == Result::kCodes ? 1 : 4;
  for (size_t at = first * e.stride; rows > 0; --rows, at += e.stride) {
    for (size_t c = 0; c < e.channels; c += 64 / element) {
      __builtin_prefetch(static_cast<char*>(e.y) + (at + c) * element, 1);
    }
    for (size_t c = 0; e.residual && c < e.channels; c += 16) {
      __builtin_prefetch(e.residual + at + c);
    }
  }
}

QONNX_INLINE void PrefetchQuads(const uint8_t* weights) {
  QONNX_UNROLLED for (size_t line = 0; line < 4 * kPanel; line += 64) {
    __builtin_prefetch(weights + kStreamAhead + line, 0, 2);
  }
}

}  // namespace
}  // namespace qonnx::cpu
