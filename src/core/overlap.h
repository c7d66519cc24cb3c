#pragma once

#include "core/math.h"
#include "flexattn/tensor.h"

namespace flexattn {

// The addresses from a view's lowest byte to its highest. Empty for a view without elements.
Span address_range(const Tensor& tensor);

// Whether two views share a byte. Interleaved views, such as columns of one matrix, do not. The
// search is exact but bounded: for strides so irregular that it gives up, the answer is true.
bool overlaps(const Tensor& a, const Tensor& b);

// Whether two elements of one view lie at the same address, with the same bound.
bool overlaps_itself(const Tensor& tensor);

}  // namespace flexattn
