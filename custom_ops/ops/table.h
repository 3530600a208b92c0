// Table(x, table): any function from 8-bit codes to 8-bit codes. A code's byte is its index.
#pragma once

#include "abi/context.h"
#include "jobs/pointwise.h"

namespace qonnx {

inline const uint8_t* Entries(const Tensor<uint8_t>& table) {
  Require(table.size == 256, "a table must have 256 entries");
  return table.data;
}

template <typename OnDevice>
class Table {
 public:
  using Device = OnDevice;

  explicit Table(const Attributes&) {}

  void Compute(const Context& context) const {
    const auto x = context.Input<uint8_t>(0);
    const uint8_t* table = Entries(context.Input<uint8_t>(1));
    uint8_t* y = context.Output<uint8_t>(x.shape);
    if (x.size) device_.Run(context, TableJob{x.data, y, x.size, table});
  }

 private:
  Device device_;
};

}  // namespace qonnx
