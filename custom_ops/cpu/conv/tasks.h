// Cuts a convolution into tasks: runs of output rows, and if those are few, ranges of channels too.
#pragma once

#include "cpu/buffer.h"
#include "cpu/conv/conv.h"
#include "cpu/pointwise/lookup.h"

namespace qonnx::cpu {

struct Task {
  size_t image, first_row, rows;
  // A part is a group of output channels: a GEMM's panel, or a depthwise layer's vector.
  size_t first_part, end_part;
};

struct TaskPlan {
  size_t rows_per_task, parts;
  // The time for one part of one pixel, in vector instructions.
  size_t cost;
};

// Calls body(task) to fill `codes`, and applies `lookup` while they are in the cache. Both are null
// for a float result.
template <typename Body>
void RunTasks(const Context& context, const Images& images, const TaskPlan& plan, size_t channels,
              uint8_t* codes, const Lookup* lookup, Body body) {
  constexpr size_t kEnoughTasks = 8, kLeastCost = 24 << 10;
  const size_t height = images.rows.output, width = images.columns.output;
  const size_t down = DivideUp(height, plan.rows_per_task), runs = images.count * down;
  const size_t run_cost = DivideUp(height, down) * width * plan.parts * plan.cost;
  size_t splits = std::min({DivideUp(kEnoughTasks, runs), plan.parts, run_cost / kLeastCost});
  // An even count, for the usual even counts of threads.
  splits = std::max<size_t>(1, splits - splits * runs % 2);
  if (runs * 2 >= kEnoughTasks) splits = 1;

  context.ForEach(runs * splits, [&](size_t i) {
    const size_t split = i / runs, run = i % runs, first = run % down * plan.rows_per_task;
    const Task task{run / down, first, std::min(plan.rows_per_task, height - first),
                    split * plan.parts / splits, (split + 1) * plan.parts / splits};
    body(task);
    if (lookup == nullptr || splits > 1) return;
    uint8_t* done = codes + (task.image * height + first) * width * channels;
    (*lookup)(done, done, task.rows * width * channels);
  });
  if (lookup && splits > 1) (*lookup)(codes, codes, images.count * height * width * channels);
}

// About `wanted` rows, such that an image's tasks are of nearly equal size.
inline size_t EvenRows(size_t height, size_t wanted) {
  return DivideUp(height, DivideUp(height, std::max<size_t>(wanted, 1)));
}

}  // namespace qonnx::cpu
