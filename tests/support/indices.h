#pragma once

#include <algorithm>

#include "flexattn/tensor.h"

namespace flexattn::test {

// Calls `visit(index)` for each index of a tensor of `sizes`, in row-major order.
template <class Visit>
void for_each_index(const Dims& sizes, const Visit& visit) {
  if (std::ranges::count(sizes, 0) > 0) {
    return;
  }
  Dims index;
  while (index.size() < sizes.size()) {
    index.push_back(0);
  }
  for (int dim = 0; dim >= 0;) {
    visit(static_cast<const Dims&>(index));
    for (dim = sizes.size() - 1; dim >= 0 && ++index[dim] == sizes[dim]; --dim) {
      index[dim] = 0;
    }
  }
}

}  // namespace flexattn::test
