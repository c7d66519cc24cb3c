#pragma once

// Tensors that turn a stray access into a crash or a NaN.

#include <cstdint>

#include "flexattn/tensor.h"

namespace flexattn::test {

enum class Layout {
  row_major,  // Ends where an inaccessible page begins, as all below do unless they say otherwise.
  after_guard,  // Row-major, and begins where an inaccessible page ends.
  token_major,  // Dimensions 1 and 2 are swapped in memory: [batch, length, heads, dim].
  transposed,   // The last two dimensions are swapped in memory.
  padded,       // Three unused elements follow each row.
  strided,      // An unused element follows each element.
  backwards,    // Every stride but the last is negative.
  reversed,     // Every stride is negative. Begins where an inaccessible page ends.
};

inline constexpr std::initializer_list<Layout> kLayouts = {
    Layout::row_major, Layout::after_guard, Layout::token_major, Layout::transposed,
    Layout::padded,    Layout::strided,     Layout::backwards,   Layout::reversed};

// Every bit is set, between the elements too. That is a NaN in every float dtype.
Tensor poisoned(DType dtype, const Dims& sizes, Layout layout = Layout::row_major);
// Sets every bit of the view's elements.
void poison(const Tensor& tensor);
// Whether every bit from the view's lowest address to its highest is set.
bool is_poisoned(const Tensor& tensor);

// `values`, converted, in poisoned memory.
Tensor guarded_copy(const Tensor& values, DType dtype, Layout layout = Layout::row_major);

// A row-major tensor of address space alone: only the pages that are touched take memory.
Tensor sparse_zeros(DType dtype, const Dims& sizes);

}  // namespace flexattn::test
