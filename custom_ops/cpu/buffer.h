// Uninitialized memory that starts on a cache line.
#pragma once

#include <initializer_list>
#include <memory>
#include <new>

namespace qonnx::cpu {

inline size_t DivideUp(size_t count, size_t step) { return (count + step - 1) / step; }

inline size_t CheckedProduct(std::initializer_list<size_t> extents) {
  size_t size = 1;
  for (const size_t extent : extents) {
    if (__builtin_mul_overflow(size, extent, &size) || size >> 48) throw std::bad_alloc();
  }
  return size;
}

template <typename T>
class Buffer {
 public:
  Buffer() = default;

  // For the product of `extents`, and `slack` more.
  explicit Buffer(std::initializer_list<size_t> extents, size_t slack = 0)
      : size_(CheckedProduct(extents) + slack) {
    data_.reset(static_cast<T*>(::operator new(size_ * sizeof(T), kLine)));
  }

  T* data() const { return data_.get(); }
  size_t size() const { return size_; }
  T& operator[](size_t index) const { return data_.get()[index]; }

 private:
  static constexpr std::align_val_t kLine{64};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, kLine); }
  };

  size_t size_ = 0;
  std::unique_ptr<T, Release> data_;
};

}  // namespace qonnx::cpu
