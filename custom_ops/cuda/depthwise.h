// Depthwise convolution. A thread computes one group of channels of one pixel.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/geometry.h"

namespace qonnx::cuda {

struct DepthwiseJob {
  const uint8_t* x;
  Geometry geometry;
  Divisor groups;
  uint8_t x_zero;
  // [tap][channel], less their zero point, and padded to whole groups.
  const int16_t* weights;
  Epilogue epilogue;
};

QONNX_INLINE void Share(const DepthwiseJob& job, const Thread& thread, Shared& shared) {
  job.epilogue.ShareTables(thread.in_block, kBlockThreads, shared);
}

QONNX_INLINE void Work(const DepthwiseJob& job, const Thread& thread, const Shared& shared) {
  const auto place = job.groups.Divide(static_cast<uint32_t>(thread.in_grid));
  const Geometry& geometry = job.geometry;
  if (place.quotient >= geometry.pixels) return;
  const uint32_t channel = place.remainder * kGroup, channels = job.epilogue.channels;
  const Corner corner = geometry.CornerOf(place.quotient);
  const uint8_t* const run_time_zero = job.epilogue.grid.zero;
  const uint32_t zeros = (run_time_zero ? *run_time_zero : job.x_zero) * 0x01010101u;

  uint32_t sums[kGroup] = {};
  const int16_t* weights = job.weights + channel;
  QONNX_NOT_UNROLLED for (int down = 0; down < geometry.rows.kernel; ++down) {
    const int row = corner.row + down * geometry.rows.dilation;
    QONNX_NOT_UNROLLED for (int across = 0; across < geometry.columns.kernel; ++across) {
      const int column = corner.column + across * geometry.columns.dilation;
      Group x = BitCast<Group>(Group::Words{{zeros, zeros}});
      if (geometry.rows.Holds(row) && geometry.columns.Holds(column)) {
        x = LoadGroup(job.x + geometry.PixelAt(corner.image, row, column) * channels + channel,
                      channels - channel);
      }
      const auto w = Chunk<int16_t, kGroup>::LoadAligned(weights);
      weights += job.groups.value() * kGroup;
      QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) sums[i] += x.values[i] * w.values[i];
    }
  }
  if (job.epilogue.float_bias) {
    QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
      if (channel + i < channels) job.epilogue.FinishFloat(sums[i], place.quotient, channel + i);
    }
    return;
  }
  Group codes;
  QONNX_UNROLLED for (int i = 0; i < kGroup; ++i) {
    codes.values[i] = job.epilogue.Requantize(sums[i], channel + i);
  }
  job.epilogue.Finish(codes, place.quotient, channel, shared);
}

}  // namespace qonnx::cuda
