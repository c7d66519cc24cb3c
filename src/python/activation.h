#pragma once

// What follows a projection's product: an activation and a gate, and one rounding.

#include <cstdint>
#include <string_view>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn::python {

// gelu is x times the normal distribution function of x, gelu_tanh its usual approximation, and
// quick_gelu is x sigmoid(1.702 x). Each is within 2^-21 * |x| of its exact value.
enum class Activation { identity, relu, silu, gelu, gelu_tanh, quick_gelu };

std::string_view to_string(Activation activation);
constexpr Activation last_value(Activation /*any*/) { return Activation::quick_gelu; }

// This many floats are read past the end of a row of sums or factors.
inline constexpr std::int64_t kActivationOverrun = 16;

struct ActivationRow {
  const float* sums = nullptr;
  const float* factors = nullptr;  // Or null.
  void* out = nullptr;
  DType dtype = DType::f32;
  std::int64_t size = 0;
};

// out = activation(sums) * factors
void activate(Isa isa, Activation activation, const ActivationRow& row);

}  // namespace flexattn::python
