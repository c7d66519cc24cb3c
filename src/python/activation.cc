#include "python/activation.h"

#include <array>

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "python/activation.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

using python::Activation;

static_assert(kLanes <= python::kActivationOverrun);

// A minimax fit of the logarithm to base 2 of the normal distribution's tail beyond a, on [0, 6].
// The tail is within 1.2e-7.
constexpr float kLogTail[] = {-0.999999702F,    -1.1511215F,     -0.459071159F,
                              -0.0529099926F,   0.00764421839F,  -0.000557571417F,
                              -2.48241722e-05F, 8.31289071e-06F, -4.73426212e-07F};

HWY_INLINE Floats gelu(Floats x) {
  const Floats magnitude = hn::IfThenElseZero(hn::Lt(hn::Abs(x), splat(6)), hn::Abs(x));
  const auto [power, fraction] = split_exponent(horner(kLogTail, magnitude));
  return hn::NegMulAdd(hn::Mul(magnitude, power), horner(kExp2, fraction), at_least(0, x));
}

// x sigmoid(y), where y has x's sign.
HWY_INLINE Floats times_sigmoid(Floats x, Floats y) {
  const Floats exponent = hn::Mul(y, splat(-kLog2E));
  const auto [power, fraction] = split_exponent(clamp(exponent, -126, 126));
  const Floats value = hn::Div(x, hn::MulAdd(power, horner(kExp2, fraction), splat(1)));
  return hn::IfThenZeroElse(hn::Gt(exponent, splat(126)), value);
}

template <class T, class Function>
HWY_INLINE void write_row(const python::ActivationRow& row, const Function& function) {
  const Row<T> out{static_cast<T*>(row.out), 1, row.size};
  const float* const sums = row.sums;
  const float* const factors = row.factors;
  for (std::int64_t at = 0; at < out.size; at += kLanes) {
    const Floats value = function(load(sums + at));
    out.write(at, factors != nullptr ? hn::Mul(value, load(factors + at)) : value);
  }
}

void activate_row(Activation activation, const python::ActivationRow& row) {
  with_element(row.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    switch (activation) {
      case Activation::identity:
        return write_row<T>(row, [](Floats x) FLEXATTN_INLINE { return x; });
      case Activation::relu:
        return write_row<T>(row, [](Floats x) FLEXATTN_INLINE { return at_least(0, x); });
      case Activation::silu:
        return write_row<T>(row, [](Floats x) FLEXATTN_INLINE { return times_sigmoid(x, x); });
      case Activation::gelu:
        return write_row<T>(row, [](Floats x) FLEXATTN_INLINE { return gelu(x); });
      case Activation::gelu_tanh:
        // (1 + tanh(y)) / 2 is sigmoid(2 y), with y = sqrt(2 / pi) (x + 0.044715 x^3).
        return write_row<T>(row, [](Floats x) FLEXATTN_INLINE {
          const Floats slope = hn::MulAdd(hn::Mul(x, x), splat(0.0713548163F), splat(1.59576912F));
          return times_sigmoid(x, hn::Mul(x, slope));
        });
      case Activation::quick_gelu:
        return write_row<T>(row, [](Floats x) FLEXATTN_INLINE {
          return times_sigmoid(x, hn::Mul(x, splat(1.702F)));
        });
    }
  });
}

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::python {

std::string_view to_string(Activation activation) {
  constexpr std::array kNames = {"identity", "relu", "silu", "gelu", "gelu_tanh", "quick_gelu"};
  return kNames[static_cast<std::size_t>(activation)];
}

void activate(Isa isa, Activation activation, const ActivationRow& row) {
  // Highway's dispatch names the targets' namespaces without their parent.
  using namespace cpu;  // NOLINT(google-build-using-namespace)
  FLEXATTN_FOR_ISA(isa, activate_row)(activation, row);
}

}  // namespace flexattn::python
#endif
