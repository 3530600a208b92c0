// Loads and stores of a vector's first elements, for instruction sets without masks.
#pragma once

#include <cstring>

#include "arithmetic.h"

namespace qonnx::cpu {
namespace {

struct PartialAccess {
  template <typename Vector, typename T>
  static QONNX_INLINE Vector Read(const T* from, size_t count) {
    if (count * sizeof(T) != sizeof(Vector)) return ReadPart<Vector>(from, count * sizeof(T));
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }

  template <typename Vector, typename T>
  static QONNX_INLINE void Write(T* to, Vector vector, size_t count) {
    if (count * sizeof(T) != sizeof vector) return WritePart(to, vector, count * sizeof(T));
    std::memcpy(to, &vector, sizeof vector);
  }

 private:
  // Out of line, so that on the usual path the vector stays in a register.
  template <typename Vector>
  __attribute__((noinline, cold)) static Vector ReadPart(const void* from, size_t bytes) {
    Vector vector{};
    std::memcpy(&vector, from, bytes);
    return vector;
  }

  template <typename Vector>
  __attribute__((noinline, cold)) static void WritePart(void* to, Vector vector, size_t bytes) {
    std::memcpy(to, &vector, bytes);
  }
};

}  // namespace
}  // namespace qonnx::cpu
