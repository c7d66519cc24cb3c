#pragma once

// The checks of a call's tensors that every front shares. Each throws invalid_argument, and
// allocates nothing unless it does.

#include <initializer_list>
#include <string_view>

#include "flexattn/tensor.h"

namespace flexattn {

// A tensor, and what messages call it.
struct Named {
  std::string_view name;
  const Tensor& tensor;
};

// These four also require the tensor to be defined. `layout` describes the dimensions.
void check_rank(Named named, int rank, std::string_view layout);
void check_sizes(Named named, const Dims& sizes);
void check_on_host(Named named);
// On the host, of any float dtype.
void check_floats(Named named, const Dims& sizes);

void check_apart(std::initializer_list<Named> outputs, Named input);

// Checks that the outputs are writable, and overlap neither each other nor the inputs. Tensors
// without elements are skipped.
void check_outputs(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs);

// Whether both have the same elements at the same indices, so that a call may work in place.
bool same_view(const Tensor& a, const Tensor& b);

}  // namespace flexattn
