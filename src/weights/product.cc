#include "weights/product.h"

namespace flexattn::weights {

Matrix::Matrix(const Tensor& tensor) : defined_(tensor.defined()) {
  if (!defined_) {
    return;
  }
  first_ = {const_cast<void*>(tensor.data()), tensor.dtype(), tensor.stride(-1)};
  element_bytes_ = static_cast<std::int64_t>(size_of(tensor.dtype()));
  // Without elements, the strides mean nothing.
  for (int dim = tensor.numel() > 0 ? tensor.rank() - 2 : -1; dim >= 0; --dim) {
    const int last = sizes_.size() - 1;
    if (tensor.size(dim) == 1) {
      continue;
    }
    if (last >= 0 && tensor.stride(dim) == strides_[last] * sizes_[last]) {
      sizes_[last] *= tensor.size(dim);
    } else {
      sizes_.push_back(tensor.size(dim));
      strides_.push_back(tensor.stride(dim));
    }
  }
}

}  // namespace flexattn::weights
