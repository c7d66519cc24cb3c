#pragma once

// Checks that freezing, pruning, multiplying and the layer share.

#include "core/check.h"
#include "core/scalar.h"
#include "plan/checks.h"

namespace flexattn::weights {

inline void check_on_host(plan::Named named) {
  require(named.tensor.defined(), named.name, " is not defined");
  require(named.tensor.device().type == DeviceType::cpu, named.name,
          " must be on the host, not on ", named.tensor.device());
}

// A host tensor of any float dtype, with these sizes.
inline void check_floats(plan::Named named, const Dims& sizes) {
  check_on_host(named);
  require(is_float(named.tensor.dtype()), named.name, " must hold floats, not ",
          named.tensor.dtype());
  plan::check_tensor(named, named.tensor.dtype(), sizes, named.tensor.device());
}

inline void check_activations(plan::Named named) {
  check_on_host(named);
  require(is_compute_dtype(named.tensor.dtype()), named.name, " must be f32, bf16 or f16, but is ",
          named.tensor.dtype());
}

inline bool same_view(const Tensor& a, const Tensor& b) {
  bool same =
      a.defined() && a.data() == b.data() && a.dtype() == b.dtype() && a.sizes() == b.sizes();
  for (int dim = 0; same && dim < a.rank(); ++dim) {
    same = a.size(dim) == 1 || a.stride(dim) == b.stride(dim);
  }
  return same;
}

}  // namespace flexattn::weights
