#include "core/operands.h"

#include "core/check.h"
#include "core/overlap.h"
#include "core/scalar.h"

namespace flexattn {

void check_rank(Named named, int rank, std::string_view layout) {
  require(named.tensor.defined(), named.name, " is not defined");
  require(named.tensor.rank() == rank, named.name, " must be ", layout, ", but has sizes ",
          named.tensor.sizes());
}

void check_sizes(Named named, const Dims& sizes) {
  require(named.tensor.defined(), named.name, " is not defined");
  require(named.tensor.sizes() == sizes, named.name, " must have sizes ", sizes, ", but has ",
          named.tensor.sizes());
}

void check_on_host(Named named) {
  require(named.tensor.defined(), named.name, " is not defined");
  require(named.tensor.device().type == DeviceType::cpu, named.name,
          " must be on the host, not on ", named.tensor.device());
}

void check_floats(Named named, const Dims& sizes) {
  check_on_host(named);
  require(is_float(named.tensor.dtype()), named.name, " must hold floats, not ",
          named.tensor.dtype());
  check_sizes(named, sizes);
}

void check_apart(std::initializer_list<Named> outputs, Named input) {
  for (const Named& output : outputs) {
    require(!overlaps(output.tensor, input.tensor), output.name, " overlaps ", input.name,
            " in memory");
  }
}

void check_outputs(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) {
  for (const Named* output = outputs.begin(); output != outputs.end(); ++output) {
    const Tensor& tensor = output->tensor;
    if (tensor.numel() == 0) {
      continue;
    }
    require(tensor.writable(), output->name, " is a view of const memory");
    require(tensor.is_contiguous() || !overlaps_itself(tensor), output->name, " has sizes ",
            tensor.sizes(), " and strides ", tensor.strides(), ", so its elements overlap");
    for (const Named* other = output + 1; other != outputs.end(); ++other) {
      check_apart({*output}, *other);
    }
  }
  for (const Named& input : inputs) {
    check_apart(outputs, input);
  }
}

bool same_view(const Tensor& a, const Tensor& b) {
  bool same =
      a.defined() && a.data() == b.data() && a.dtype() == b.dtype() && a.sizes() == b.sizes();
  for (int dim = 0; same && dim < a.rank(); ++dim) {
    same = a.size(dim) == 1 || a.stride(dim) == b.stride(dim);
  }
  return same;
}

}  // namespace flexattn
