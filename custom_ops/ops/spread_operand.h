// An operand as if it had been broadcast to the result's shape, a chunk at a time.
#pragma once

#include "cpu/buffer.h"
#include "cpu/formula/config.h"
#include "ops/broadcast.h"

namespace qonnx {

template <typename T>
class SpreadOperand {
 public:
  // The result has `size` values, and not 0.
  SpreadOperand(const Tensor<T>& x, const Shape& result, size_t size) : data_(x.data) {
    size_t stride = 1, span = 1;
    for (size_t axis = 0; axis < result.size() && x.size < size; ++axis) {
      const auto extent = static_cast<size_t>(ExtentOf(result, axis));
      const bool varies = ExtentOf(x.shape, axis) != 1;
      if (extent == 1) continue;
      if (axes_.empty() || varies != (axes_.back().stride != 0))
        axes_.push_back({1, varies * stride});
      axes_.back().extent *= extent, span *= extent;
      if (varies) stride *= extent, period_ = span;
    }
    // One that soon repeats, such as a value for each channel of a pixel, is spread only once.
    constexpr size_t kLongestPeriod = 4096;
    if (axes_.empty() || period_ > kLongestPeriod || size <= cpu::kFormulaChunk) return;
    repeated_ = cpu::Buffer<T>({period_ + cpu::kFormulaChunk});
    Gather(0, repeated_.size(), repeated_.data());
  }

  // Whole vectors may be read there. `room` is for a chunk, in case they have to be copied.
  const T* At(size_t first, size_t count, T* room) const {
    if (repeated_.size()) return &repeated_[first % period_];
    if (axes_.empty() && count % cpu::kWholeVectors == 0) return data_ + first;
    axes_.empty() ? void(std::copy_n(data_ + first, count, room)) : Gather(first, count, room);
    return room;
  }

 private:
  struct Axis {
    size_t extent, stride;
  };

  // Past the result's end, it starts again.
  void Gather(size_t first, size_t count, T* to) const {
    const Axis inner = axes_[0];
    for (size_t run = first / inner.extent, skip = first % inner.extent; count; ++run, skip = 0) {
      const T* from = data_ + skip * inner.stride;
      for (size_t axis = 1, rest = run; axis < axes_.size(); rest /= axes_[axis++].extent) {
        from += rest % axes_[axis].extent * axes_[axis].stride;
      }
      const size_t length = std::min(count, inner.extent - skip);
      to = inner.stride ? std::copy_n(from, length, to) : std::fill_n(to, length, *from);
      count -= length;
    }
  }

  const T* data_;
  // From the innermost, with neighbours of one kind merged. There are none if nothing is spread.
  std::vector<Axis> axes_;
  size_t period_ = 1;
  cpu::Buffer<T> repeated_;
};

}  // namespace qonnx
