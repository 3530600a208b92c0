#include "cpu/isa/bytes.h"
#include "cpu/layout/config.h"

namespace qonnx::cpu {
namespace {

// Calls body(size, pixel, first) for pieces that cover `count`, all of one size that is known when
// compiling. The last overlaps the one before.
template <size_t kSize, typename Body>
QONNX_INLINE void ForPieces(size_t count, size_t pixels, Body body) {
  if (count >= kSize) {
    for (size_t pixel = 0; pixel < pixels; ++pixel) {
      const std::integral_constant<size_t, kSize> size;
      for (size_t first = 0; first + kSize < count; first += kSize) body(size, pixel, first);
      body(size, pixel, count - kSize);
    }
  } else if constexpr (kSize > 1) {
    ForPieces<kSize / 2>(count, pixels, body);
  }
}

void Copy(Source x, Destination y, size_t count, size_t pixels) {
  ForPieces<kBytes>(count, pixels, [=](auto size, size_t pixel, size_t first) QONNX_LAMBDA {
    std::memcpy(y.data + pixel * y.stride + first, x.data + pixel * x.stride + first, size);
  });
}

// A little-endian 16-bit number is a pair of bytes.
template <size_t kSize>
QONNX_INLINE void ZipPiece(const uint8_t* a, const uint8_t* b, uint8_t* y) {
  typedef uint8_t Narrow __attribute__((vector_size(16)));
  typedef uint16_t Wide __attribute__((vector_size(32)));
  Narrow left{}, right{};
  std::memcpy(&left, a, kSize), std::memcpy(&right, b, kSize);
  const Wide both = __builtin_convertvector(left, Wide) | __builtin_convertvector(right, Wide) << 8;
  std::memcpy(y, &both, 2 * kSize);
}

void Zip(Source a, Source b, Destination y, size_t count, size_t pixels) {
  ForPieces<16>(count, pixels, [=](auto size, size_t pixel, size_t first) QONNX_LAMBDA {
    ZipPiece<decltype(size)::value>(a.data + pixel * a.stride + first,
                                    b.data + pixel * b.stride + first,
                                    y.data + pixel * y.stride + 2 * first);
  });
}

void ApplyLines(const uint8_t* x, uint8_t* y, size_t channels, size_t pixels, const Lines& lines) {
  const Bytes least = Bytes{} + lines.least, most = Bytes{} + lines.most;
  ForChannelVectors(channels, [&](size_t first, size_t count) QONNX_LAMBDA {
    F slopes[4], offsets[4];
    QONNX_UNROLLED for (size_t part = 0; part < 4; ++part) {
      slopes[part] = Isa::Load(lines.slopes + first + part * kWidth, kWidth);
      offsets[part] = Isa::Load(lines.offsets + first + part * kWidth, kWidth);
    }
    for (size_t at = first; at < pixels * channels; at += channels) {
      const auto code = [&](size_t part) QONNX_LAMBDA {
        const F real = Isa::ToFloats(Isa::Widen<0>(x + at + part * kWidth));
        return Isa::Round(Fma(real, slopes[part], offsets[part]));
      };
      const I codes = Isa::PackInOrder(code(0), code(1), code(2), code(3), Isa::Repeat(0));
      const Bytes raised = Larger(As<Bytes>(codes), least);
      Isa::StoreBytes(y + at, As<I>(raised < most ? raised : most), count);
    }
  });
}

}  // namespace

template <>
LayoutConfig ConfigFor<LayoutConfig, kCompiledTarget>() {
  return {Copy, Zip, ApplyLines};
}

}  // namespace qonnx::cpu
