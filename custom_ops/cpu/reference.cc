#include "cpu/device.h"

namespace qonnx::cpu {
namespace {

uint8_t PoolWindow(const WindowPoolJob& job, const uint8_t* x, size_t row, size_t column) {
  const Extent &rows = job.images.rows, &columns = job.images.columns;
  uint8_t largest = 0;
  float sum = 0;
  int taps = 0;
  for (size_t down = 0; down < job.vertical.kernel; ++down) {
    for (size_t across = 0; across < job.horizontal.kernel; ++across) {
      // Both wrap round before the image.
      const size_t i = row * job.vertical.stride + down * job.vertical.dilation - rows.before;
      const size_t j =
          column * job.horizontal.stride + across * job.horizontal.dilation - columns.before;
      const bool is_inside = i < rows.input && j < columns.input;
      taps += is_inside || job.counts_padding;
      if (!is_inside) continue;
      const uint8_t code = x[(i * columns.input + j) * job.channels];
      largest = std::max(largest, code), sum += job.average.Real(code);
    }
  }
  return job.is_average ? job.average.OfWindow(sum, taps) : largest;
}

}  // namespace

void Device::Run(const Context&, const QuantizeJob& job) const {
  for (size_t i = 0; i < job.size; ++i) {
    job.y[i] = job.table[RoundToCode(job.x[i] / job.scale, job.zero)];
  }
}

void Device::Run(const Context&, const WindowPoolJob& job) const {
  const Images& images = job.images;
  uint8_t* y = job.y;
  for (size_t image = 0; image < images.count; ++image) {
    const uint8_t* x =
        images.data + image * images.rows.input * images.columns.input * job.channels;
    for (size_t row = 0; row < images.rows.output; ++row) {
      for (size_t column = 0; column < images.columns.output; ++column) {
        for (size_t c = 0; c < job.channels; ++c) *y++ = PoolWindow(job, x + c, row, column);
      }
    }
  }
}

void Device::Run(const Context&, const ImagePoolJob<uint8_t>& job) const {
  for (size_t image = 0; image < job.images; ++image) {
    for (size_t c = 0; c < job.channels; ++c) {
      uint32_t sum = 0;
      for (size_t pixel = 0; pixel < job.pixels; ++pixel) {
        sum += job.x[(image * job.pixels + pixel) * job.channels + c];
      }
      job.y[image * job.channels + c] = job.average.OfImage(sum, uint32_t(job.pixels));
    }
  }
}

}  // namespace qonnx::cpu
