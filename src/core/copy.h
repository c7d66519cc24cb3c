#pragma once

#include "flexattn/tensor.h"

namespace flexattn {

// Converts between host tensors of equal sizes, which have elements and do not overlap. A large
// copy runs on the default threads.
void copy_elements(const Tensor& from, const Tensor& to);

}  // namespace flexattn
