// Products and sums of codes, in blocks that pass through every step while they are in the cache.
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/pointwise/pointwise.h"

namespace qonnx::cpu {
namespace {

constexpr size_t kBlock = 4 << 10, kTaskBytes = 48 << 10;
// From this length on, a row whose other operands are constant is faster through its own table.
constexpr size_t kLeastTabulated = 1 << 10;

class Steps {
 public:
  Steps(const PointwiseKernels& kernels, const ArithmeticJob& job)
      : kernels_(kernels),
        job_(job),
        gate_(kernels, job.gate ? job.gate : job.table),
        table_(kernels, job.table) {}

  void operator()(const uint8_t* const (&x)[3], uint8_t* y, size_t count) const {
    if (job_.form == Form::kMul || job_.form == Form::kMulAdd) {
      kernels_.multiply(x[0], x[1], y, count, job_.product);
    } else {
      Add(x[0], x[1], y, count);
    }
    if (job_.form == Form::kMulAdd) Add(y, x[2], y, count);
    if (job_.form == Form::kAddMul) {
      alignas(64) uint8_t gated[kBlock];
      gate_(x[2], gated, count);
      kernels_.multiply(y, gated, y, count, job_.product);
    }
    table_(y, y, count);
  }

 private:
  void Add(const uint8_t* a, const uint8_t* b, uint8_t* y, size_t count) const {
    kernels_.add(job_.is_swapped ? b : a, job_.is_swapped ? a : b, y, count, job_.sum);
  }

  const PointwiseKernels& kernels_;
  const ArithmeticJob& job_;
  Lookup gate_, table_;
};

// Gives a block of one operand as contiguous bytes, repeating those that are broadcast.
class Operand {
 public:
  const uint8_t* Block(const uint8_t* first, const size_t* strides, size_t rows, size_t columns) {
    if (strides[0] && (strides[1] || rows == 1)) return first;
    // Within a task, a block that starts at the same place has the same contents.
    if (first != first_ || rows * columns > size_) {
      for (size_t row = 0; row < rows; ++row) {
        const uint8_t* from = first + row * strides[1];
        uint8_t* to = bytes_ + row * columns;
        strides[0] ? std::memcpy(to, from, columns) : std::memset(to, *from, columns);
      }
      first_ = first, size_ = rows * columns;
    }
    return bytes_;
  }

 private:
  alignas(64) uint8_t bytes_[kBlock];
  const uint8_t* first_ = nullptr;
  size_t size_ = 0;
};

// If one operand alone varies along a long row, the result is a table of its codes: that operand's
// index, or else -1.
int Tabulated(const ArithmeticJob& job) {
  int varying = 0, last = -1;
  for (int i = 0; i < job.OperandCount(); ++i) {
    if (job.broadcast.strides[i][0]) ++varying, last = i;
  }
  return varying == 1 && job.broadcast.extents[0] >= kLeastTabulated ? last : -1;
}

}  // namespace

void Pointwise::Run(const Context& context, const ArithmeticJob& job) const {
  const Steps steps(kernels_, job);
  const Broadcast& plan = job.broadcast;
  const int tabulated = Tabulated(job);
  // A block is several whole rows, or a piece of one.
  const size_t width = plan.extents[0], height = plan.extents[1];
  const size_t block_width = std::min(width, tabulated < 0 ? kBlock : kTaskBytes);
  const size_t block_height = tabulated < 0 ? std::min(height, kBlock / block_width) : 1;
  const size_t across = (width - 1) / block_width + 1, down = (height - 1) / block_height + 1;
  const size_t blocks = job.size / (width * height) * down * across;

  const size_t per_task = kTaskBytes / (block_width * block_height);
  context.ForBlocks(blocks, per_task, [&](size_t begin, size_t end) {
    Operand operands[3];
    for (size_t block = begin; block < end; ++block) {
      const size_t column = block % across * block_width;
      const size_t row = block / across % down * block_height, plane = block / across / down;
      const size_t columns = std::min(block_width, width - column);
      const size_t rows = std::min(block_height, height - row);
      uint8_t* y = job.y + (plane * height + row) * width + column;
      const uint8_t* x[3] = {};
      for (int i = 0; i < job.OperandCount(); ++i) {
        const size_t* strides = plan.strides[i];
        x[i] = job.operands[i] + column * strides[0] + row * strides[1];
        size_t rest = plane;
        for (int axis = 2; axis < plan.axes; rest /= plan.extents[axis++]) {
          x[i] += rest % plan.extents[axis] * strides[axis];
        }
        x[i] = operands[i].Block(x[i], strides, rows, tabulated < 0 ? columns : 256);
      }
      if (tabulated < 0) {
        steps(x, y, rows * columns);
        continue;
      }
      uint8_t codes[256], table[256];
      std::iota(codes, codes + 256, 0);
      const uint8_t* varying = std::exchange(x[tabulated], codes);
      steps(x, table, 256);
      kernels_.table(varying, y, columns, table);
    }
  });
}

}  // namespace qonnx::cpu
