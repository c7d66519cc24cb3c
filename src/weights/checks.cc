#include "weights/checks.h"

#include <algorithm>

#include "core/check.h"
#include "core/overlap.h"
#include "core/scalar.h"

namespace flexattn::weights {

void check_activations(Named named) {
  check_on_host(named);
  require(is_compute_dtype(named.tensor.dtype()), named.name, " must be f32, bf16 or f16, but is ",
          named.tensor.dtype());
}

void check_vector(Named named, std::initializer_list<std::int64_t> sizes) {
  const auto& [name, tensor] = named;
  check_on_host(named);
  require(is_float(tensor.dtype()), name, " must hold floats, not ", tensor.dtype());
  if (tensor.rank() != 1 || std::ranges::count(sizes, tensor.size(0)) == 0) {
    std::string choices;
    for (const std::int64_t size : sizes) {
      choices += concat(choices.empty() ? "[" : " or [", size, "]");
    }
    fail(ErrorCode::invalid_argument, name, " must have sizes ", choices, ", but has ",
         tensor.sizes());
  }
}

void check_in_place(const Tensor& out, Named input) {
  require(same_view(input.tensor, out) || !overlaps(out, input.tensor), "out overlaps ", input.name,
          " in memory, but is not the same view");
}

}  // namespace flexattn::weights
