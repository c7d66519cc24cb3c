#pragma once

// Checks that freezing, pruning and multiplying share.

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

}  // namespace flexattn::weights
