#pragma once

#include <algorithm>

#include "flexattn/tensor.h"

namespace flexattn::expr {

class TableSummary;

// The values of one of a graph's captures, for one call: a plain copy of a view, which keeps
// nothing alive. Readers take one per Graph::captures, with that capture's sizes.
struct Table {
  const void* data = nullptr;
  DType dtype = DType::f32;
  Dims sizes;
  Dims strides;
  const TableSummary* summary = nullptr;  // Only while the values cannot change.
  // Likewise: its entries as expr/labels.h numbers them, and which tables share those numbers.
  const Table* labels = nullptr;
  int labelled_with = 0;

  bool has_elements() const { return std::ranges::find(sizes, 0) == sizes.end(); }

  static Table of(const Tensor& values) {
    return {values.data(), values.dtype(), values.sizes(), values.strides()};
  }
};

}  // namespace flexattn::expr
