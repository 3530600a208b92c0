#include "cpu/pooling/pooling.h"

#include "cpu/scratch.h"

namespace qonnx::cpu {
namespace {

constexpr size_t kTaskBytes = 48 << 10;

// Calls body(codes, results, count) for runs of channels of each image.
template <typename Output, typename Body>
void ForChannelRuns(const Context& context, const ImagePoolJob<Output>& job, Body body) {
  constexpr size_t kLine = 64;
  const size_t run = kLine * std::max<size_t>(1, kTaskBytes / kLine / job.pixels);
  const size_t runs = DivideUp(job.channels, run);
  context.ForEach(job.images * runs, [&](size_t task) {
    const size_t image = task / runs, first = task % runs * run;
    body(job.x + image * job.pixels * job.channels + first, job.y + image * job.channels + first,
         std::min(run, job.channels - first));
  });
}

}  // namespace

void Pooling::Run(const Context& context, const WindowPoolJob& job) const {
  const Extent &rows = job.images.rows, &columns = job.images.columns;
  PoolRow* const pool = job.is_average ? windows_.average : windows_.maximum;
  const size_t line = columns.output * job.channels;
  const size_t image_size = rows.input * columns.input * job.channels;
  context.ForBlocks(job.images.count * rows.output, DivideUp(kTaskBytes / 2, line),
                    [&](size_t begin, size_t end) {
                      for (size_t row = begin; row < end; ++row) {
                        pool(job, job.images.data + row / rows.output * image_size,
                             row % rows.output, job.y + row * line);
                      }
                    });
}

void Pooling::Run(const Context& context, const ImagePoolJob<uint8_t>& job) const {
  ForChannelRuns(context, job, [&](const uint8_t* x, uint8_t* y, size_t count) {
    uint32_t* const sums = Scratch<uint32_t>(kChannelSums, {count});
    kernels_.sum_codes(x, job.pixels, job.channels, count, sums);
    kernels_.average_sums(sums, y, count, job.pixels, job.average);
  });
}

void Pooling::Run(const Context& context, const ImagePoolJob<float>& job) const {
  ForChannelRuns(context, job, [&](const uint8_t* x, float* y, size_t count) {
    kernels_.sum_pixels(x, job.pixels, job.channels, count, static_cast<float>(job.average.x_zero),
                        job.average.x_scale, y);
    for (size_t c = 0; c < count; ++c) y[c] /= static_cast<float>(job.pixels);
  });
}

}  // namespace qonnx::cpu
