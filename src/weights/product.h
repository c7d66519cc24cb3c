#pragma once

// A checked call of `linear`, and the steps before and after the GEMM that all providers share.

#include <cstddef>
#include <cstdint>

#include "core/convert.h"
#include "core/math.h"
#include "flexattn/execution.h"
#include "flexattn/tensor.h"

namespace flexattn::weights {

// A `[..., columns]` host tensor as a list of rows, in row-major order of its leading dimensions.
class Matrix {
 public:
  Matrix() = default;
  // Borrows the elements. An undefined tensor gives an undefined matrix.
  explicit Matrix(const Tensor& tensor);

  bool defined() const { return defined_; }
  DType dtype() const { return first_.dtype; }
  std::int64_t column_bytes() const { return first_.stride * element_bytes_; }
  // Row `index`, from `column` on. Both are in range.
  Line row(std::int64_t index, std::int64_t column = 0) const {
    std::int64_t offset = column * first_.stride;
    for (int dim = 0; dim + 1 < sizes_.size(); ++dim) {
      offset += index % sizes_[dim] * strides_[dim];
      index /= sizes_[dim];
    }
    if (!sizes_.empty()) {
      offset += index * strides_[sizes_.size() - 1];
    }
    return {static_cast<std::byte*>(first_.data) + offset * element_bytes_, first_.dtype,
            first_.stride};
  }

 private:
  Line first_;
  // The leading dimensions, innermost first, with those merged that can be.
  Dims sizes_;
  Dims strides_;
  std::int64_t element_bytes_ = 0;
  bool defined_ = false;
};

// out = x weight^T + bias + residual. There is at least one row and one output feature, but there
// may be no input features. `x` may be `out`, so a row of it is copied before any of that row is
// written.
struct Product {
  std::int64_t rows = 0;
  Matrix x;
  Matrix out;
  Matrix bias;      // One row, or undefined.
  Matrix residual;  // Or undefined. It may be `out`.
  ThreadPool* pool = nullptr;
  int threads = 1;
};

// A rectangle of the output, as float32 sums of products.
struct Totals {
  Span rows;
  Span columns;
  const float* sums = nullptr;  // Its first element.
  std::int64_t pitch = 0;
  const float* scales = nullptr;  // One for each output feature of the whole weight, or null.
};

// The epilogue: writes sums * scales + bias + residual to `product.out`, rounded once. It touches
// nothing outside the rectangle, and allocates nothing.
void finish(Isa isa, const Product& product, const Totals& totals);

}  // namespace flexattn::weights
