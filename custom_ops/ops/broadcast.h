// NumPy's broadcasting, for up to three operands.
#pragma once

#include "abi/context.h"
#include "jobs/pointwise.h"

namespace qonnx {

// Axes count from the innermost, and those that a shape lacks have extent 1.
inline int64_t ExtentOf(const Shape& shape, size_t axis) {
  return axis < shape.size() ? shape[shape.size() - 1 - axis] : 1;
}

inline Shape BroadcastShape(const Shape& a, const Shape& b) {
  Shape result(std::max(a.size(), b.size()));
  for (size_t axis = 0; axis < result.size(); ++axis) {
    const int64_t left = ExtentOf(a, axis), right = ExtentOf(b, axis);
    Require(left == right || left == 1 || right == 1, "the inputs' shapes do not broadcast");
    result[result.size() - 1 - axis] = left == 1 ? right : left;
  }
  return result;
}

inline Broadcast PlanBroadcast(const Shape& result, const Shape* const (&operands)[3]) {
  Broadcast plan{};
  size_t sizes[3] = {1, 1, 1};
  unsigned previous = 0;
  for (size_t axis = 0; axis < result.size(); ++axis) {
    const auto extent = static_cast<size_t>(ExtentOf(result, axis));
    if (extent == 1) continue;
    unsigned varying = 0;
    for (int i = 0; i < 3; ++i) varying |= unsigned{ExtentOf(*operands[i], axis) != 1} << i;
    if (varying != previous) {
      Require(plan.axes < Broadcast::kMostAxes, "the inputs broadcast along too many axes");
      for (int i = 0; i < 3; ++i) plan.strides[i][plan.axes] = varying >> i & 1 ? sizes[i] : 0;
      plan.extents[plan.axes++] = 1;
      previous = varying;
    }
    plan.extents[plan.axes - 1] *= extent;
    for (int i = 0; i < 3; ++i) sizes[i] *= varying >> i & 1 ? extent : 1;
  }
  // Devices rely on at least two axes.
  while (plan.axes < 2) plan.extents[plan.axes++] = 1;
  return plan;
}

}  // namespace qonnx
