// Pooling over windows and over whole images, with the channels last.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/fragments.h"
#include "cuda/geometry.h"
#include "jobs/pooling.h"

namespace qonnx::cuda {

// A thread computes one group of channels of one pixel.
struct WindowJob : WindowPoolJob {
  Geometry geometry;
  Divisor groups;
};

QONNX_INLINE void Work(const WindowJob& job, const Thread& thread, const Shared&) {
  const auto place = job.groups.Divide(static_cast<uint32_t>(thread.in_grid));
  const Geometry& geometry = job.geometry;
  if (place.quotient >= geometry.pixels) return;
  const uint32_t channel = place.remainder * kGroup;
  const int count = static_cast<int>(job.channels - channel);
  const Corner corner = geometry.CornerOf(place.quotient);
  int largest[kGroup] = {}, taps = 0;
  float sums[kGroup] = {};
  QONNX_NOT_UNROLLED for (int down = 0; down < geometry.rows.kernel; ++down) {
    const int row = corner.row + down * geometry.rows.dilation;
    QONNX_NOT_UNROLLED for (int across = 0; across < geometry.columns.kernel; ++across) {
      const int column = corner.column + across * geometry.columns.dilation;
      const bool is_inside = geometry.rows.Holds(row) && geometry.columns.Holds(column);
      taps += is_inside || job.counts_padding;
      if (!is_inside) continue;
      const size_t pixel = geometry.PixelAt(corner.image, row, column);
      const Group x = LoadGroup(job.images.data + pixel * job.channels + channel, count);
      if (job.is_average) {
        QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) sums[i] += job.average.Real(x.values[i]);
      } else {
        QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
          largest[i] = x.values[i] > largest[i] ? x.values[i] : largest[i];
        }
      }
    }
  }
  Group codes;
  QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
    codes.values[i] = job.is_average ? job.average.OfWindow(sums[i], taps) : largest[i];
  }
  StoreGroup(job.y + place.quotient * job.channels + channel, codes, count);
}

// A sum of floats depends on its order, so one thread takes a whole channel.
QONNX_INLINE void Work(const ImagePoolJob<float>& job, const Thread& thread, const Shared&) {
  if (thread.in_grid >= job.images * job.channels) return;
  const size_t image = thread.in_grid / job.channels;
  const uint8_t* x = job.x + image * job.pixels * job.channels + thread.in_grid % job.channels;
  float sum = 0;
  for (size_t pixel = 0; pixel < job.pixels; ++pixel) {
    sum += job.average.Real(x[pixel * job.channels]);
  }
  job.y[thread.in_grid] = sum / static_cast<float>(job.pixels);
}

// A block takes kWarpLanes channels of one image, and its warps share the pixels.
template <>
struct KernelFor<ImagePoolJob<uint8_t>> {
  static constexpr unsigned kWarps = 16, kThreads = kWarps * kWarpLanes, kLeastResidentBlocks = 1;

  struct Memory {
    uint32_t sums[kWarps][kWarpLanes];
  };

  static QONNX_INLINE void Run(const ImagePoolJob<uint8_t>& job, const Thread& thread,
                               Memory& memory) {
    const unsigned lane = thread.in_block % kWarpLanes, warp = thread.in_block / kWarpLanes;
    const auto images = static_cast<unsigned>(job.images);
    const size_t image = thread.block % images;
    const size_t channel = size_t{thread.block / images} * kWarpLanes + lane;
    uint32_t sum = 0;
    for (size_t pixel = warp; pixel < job.pixels && channel < job.channels; pixel += kWarps) {
      sum += job.x[(image * job.pixels + pixel) * job.channels + channel];
    }
    memory.sums[warp][lane] = sum;
    Barrier();
    if (warp > 0 || channel >= job.channels) return;
    for (unsigned other = 1; other < kWarps; ++other) sum += memory.sums[other][lane];
    job.y[image * job.channels + channel] = job.average.OfImage(sum, uint32_t(job.pixels));
  }
};

}  // namespace qonnx::cuda
