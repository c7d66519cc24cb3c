#pragma once

// Python gets copies of a step's page table and slots, since it cannot be kept from starting the
// next step. An array comes back without its stamp, so the copies are known by their addresses.

#include "flexattn/tensor.h"

namespace flexattn::python {

Tensor copy_for_python(const Tensor& table);

// With the stamp of the copy that it is a view of, if it is one.
Tensor restamped(const Tensor& array);

}  // namespace flexattn::python
