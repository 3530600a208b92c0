#include "cpu/isa/bytes.h"
#include "cpu/pooling/config.h"

namespace qonnx::cpu {
namespace {

// The taps of one window, along one axis, that lie inside the image.
struct Taps {
  size_t first, count;

  QONNX_INLINE Taps(const Window& window, const Extent& extent, size_t output) {
    first = output * window.stride - extent.before, count = window.kernel;
    // A place before the image wraps round.
    for (; count && first >= extent.input; --count) first += window.dilation;
    while (count && first + (count - 1) * window.dilation >= extent.input) --count;
  }
};

// Calls pool(for_taps, taps) for each vector of results. for_taps(f) calls f(codes), row by row.
template <typename Pool>
QONNX_INLINE void ForWindows(const WindowPoolJob& job, const uint8_t* x, size_t row, uint8_t* y,
                             Pool pool) {
  const Window horizontal = job.horizontal;
  const Extent columns = job.images.columns;
  const size_t channels = job.channels, line = columns.input * channels;
  const size_t down_step = job.vertical.dilation * line, step = horizontal.dilation * channels;
  const Taps down(job.vertical, job.images.rows, row);
  for (size_t column = 0; column < columns.output; ++column, y += channels) {
    const Taps across(horizontal, columns, column);
    const size_t corner = down.first * line + across.first * channels;
    // Part of a vector is slow to load, so a thin pixel is read with those after it.
    const size_t reach = corner + down.count * down_step + across.count * step + kBytes;
    const bool may_overread = reach <= job.images.rows.input * line;
    ForChannelVectors(channels, [&](size_t first, size_t count) QONNX_LAMBDA {
      const auto for_taps = [&](auto take) QONNX_LAMBDA {
        for (size_t i = 0, start = corner + first; i < down.count; ++i, start += down_step) {
          for (size_t j = 0; j < across.count; ++j) {
            const uint8_t* codes = x + start + j * step;
            take(may_overread ? Whole<I>(codes) : Isa::LoadBytes(codes, count));
          }
        }
      };
      Isa::StoreBytes(y + first, pool(for_taps, down.count * across.count), count);
    });
  }
}

void Maximum(const WindowPoolJob& job, const uint8_t* x, size_t row, uint8_t* y) {
  ForWindows(job, x, row, y, [](auto for_taps, size_t) QONNX_LAMBDA {
    Bytes largest{};
    for_taps([&](I codes) QONNX_LAMBDA { largest = Larger(largest, As<Bytes>(codes)); });
    return As<I>(largest);
  });
}

// Average::OfWindow
void Mean(const WindowPoolJob& job, const uint8_t* x, size_t row, uint8_t* y) {
  const F x_zero(float(job.average.x_zero)), x_scale(job.average.x_scale);
  const F y_zero(float(job.average.y_zero)), y_scale(job.average.y_scale);
  const size_t fixed_count = job.counts_padding ? job.vertical.kernel * job.horizontal.kernel : 0;
  ForWindows(job, x, row, y, [&](auto for_taps, size_t taps) QONNX_LAMBDA {
    F sums[4] = {F(0.0f), F(0.0f), F(0.0f), F(0.0f)};
    for_taps([&](I codes) QONNX_LAMBDA {
      QONNX_UNROLLED for (int part = 0; part < 4; ++part) {
        sums[part] = sums[part] + (Isa::ToFloats(Isa::Unpack(codes, part)) - x_zero) * x_scale;
      }
    });
    const F count(float(fixed_count ? fixed_count : taps));
    const auto code = [&](int part) QONNX_LAMBDA {
      return Isa::Round(Min(Max(sums[part] / count / y_scale + y_zero, F(0.0f)), F(255.0f)));
    };
    return Isa::Pack(code(0), code(1), code(2), code(3));
  });
}

}  // namespace

template <>
PoolingConfig ConfigFor<PoolingConfig, kCompiledTarget>() {
  return {Maximum, Mean};
}

}  // namespace qonnx::cpu
