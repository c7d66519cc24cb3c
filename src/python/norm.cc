// The RMS norm of a frozen PyTorch model, which PyTorch would make of seven operators.

#include <algorithm>
#include <cmath>

#include "core/isa.h"
#include "core/math.h"
#include "core/threads.h"
#include "python/torch_views.h"
#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "python/norm.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// It rounds to T where PyTorch does: before the weight, and after it.
template <class T>
HWY_INLINE void normalize_row(Row<const T> x, Row<const T> weight, float epsilon, Row<T> out) {
  Floats squares = hn::Zero(kF32);
  for (std::int64_t at = 0; at < x.size; at += kLanes) {
    const Floats values = x.floats(at);
    squares = hn::MulAdd(values, values, squares);
  }
  const float mean = hn::GetLane(hn::SumOfLanes(kF32, squares)) / static_cast<float>(x.size);
  const Floats factor = splat(1 / std::sqrt(mean + epsilon));
  for (std::int64_t at = 0; at < x.size; at += kLanes) {
    T rounded[kLanes];
    narrow(hn::Mul(x.floats(at), factor), rounded);
    out.write(at, hn::Mul(widen(rounded), weight.floats(at)));
  }
}

void normalize_rows(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& out,
                    Span rows) {
  const std::int64_t size = weight.numel();
  with_element(x.dtype(), [&]<class T>(T*) FLEXATTN_INLINE {
    for (std::int64_t at = rows.begin * size; at < rows.end * size; at += size) {
      normalize_row<T>({static_cast<const T*>(x.data()) + at, 1, size},
                       {static_cast<const T*>(weight.data()), 1, size}, epsilon,
                       {static_cast<T*>(out.mutable_data()) + at, 1, size});
    }
  });
}

}  // namespace
}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::python {
namespace {

// Fewer are not worth waking another thread.
constexpr std::int64_t kItemValues = std::int64_t{1} << 15;

bool is_dense(const TorchView& view) {
  return view.defined() && !view.sizes().empty() && !view.bytes().empty() &&
         is_compute_dtype(view.dtype()) && view.borrowed().is_contiguous();
}

// None unless both tensors are plain, dense and of one dtype, and PyTorch need not hear of the
// call.
nb::object rms_norm_if_plain(nb::handle x, nb::handle weight, float epsilon) {
  if (operators_are_watched()) {
    return nb::none();
  }
  const TorchView input(x);
  const TorchView factors(weight);
  if (!is_dense(input) || !is_dense(factors) || input.dtype() != factors.dtype() ||
      factors.sizes() != Dims{input.sizes()[input.sizes().size() - 1]} ||
      (is_grad_enabled() && (requires_grad(x) || requires_grad(weight)))) {
    return nb::none();
  }
  nb::object out = new_empty(x, input.sizes());
  const TorchView made = TorchView::unchecked(out);
  if (!made.defined()) {
    return nb::none();
  }
  // Highway's dispatch names the targets' namespaces without their parent.
  using namespace cpu;  // NOLINT(google-build-using-namespace)
  const auto normalize = FLEXATTN_FOR_ISA(best_isa({}), normalize_rows);
  const std::int64_t rows = input.borrowed().numel() / factors.sizes()[0];
  const std::int64_t each = ceil_div(kItemValues, factors.sizes()[0]);
  const int threads = rows > each ? torch_threads() : 1;
  {
    const WithoutGil released;
    parallel_for(nullptr, threads, ceil_div(rows, each), [&](std::int64_t item, int) {
      normalize(input.borrowed(), factors.borrowed(), epsilon, made.borrowed(),
                {item * each, std::min((item + 1) * each, rows)});
    });
  }
  return out;
}

}  // namespace

void bind_norm(nb::module_& module) {
  module.def("rms_norm_if_plain", &rms_norm_if_plain, nb::arg().none(), nb::arg().none(),
             nb::arg());
}

}  // namespace flexattn::python
#endif
