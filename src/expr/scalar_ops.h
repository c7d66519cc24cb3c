#pragma once

// Operations at one position, and the longer of the meanings in the table of operations.

#include <cstdint>
#include <optional>
#include <span>

#include "expr/graph.h"
#include "expr/table.h"

namespace flexattn::expr {

// Where `index` points in a dimension of `size` > 0: from the end if negative, then clamped.
constexpr std::int64_t clamp_index(std::int64_t index, std::int64_t size) {
  const std::int64_t from_start = index < 0 ? index + size : index;
  return from_start < 0 ? 0 : (from_start < size ? from_start : size - 1);
}

// Integers wrap, so their arithmetic is done on their bits.
constexpr std::uint64_t bits(std::int64_t value) { return static_cast<std::uint64_t>(value); }
constexpr std::int64_t wrap(std::uint64_t value) { return static_cast<std::int64_t>(value); }

// As in Python, but a zero divisor gives 0. The smallest integer over -1 would trap in hardware.
constexpr std::int64_t floor_mod(std::int64_t x, std::int64_t y) {
  const std::int64_t remainder = y == 0 || y == -1 ? 0 : x % y;
  return remainder != 0 && (remainder ^ y) < 0 ? remainder + y : remainder;
}
constexpr std::int64_t floor_div(std::int64_t x, std::int64_t y) {
  if (y == 0 || y == -1) {
    return wrap(bits(x) * bits(y));
  }
  return x / y - (x % y != 0 && (x ^ y) < 0 ? 1 : 0);
}

// As in Python, but a zero divisor gives infinity or NaN.
double float_mod(double x, double y);
double float_floor_div(double x, double y);

// A negative exponent gives 0.
std::int64_t int_pow(std::int64_t base, std::int64_t exponent);

// The value of node `id`, which is no leaf, given the values of its operands in order. Floats are
// computed in float64 and not rounded. The value of a row is its offset in elements, in `i`.
Value apply(const Graph& graph, NodeId id, std::span<const Value> operands,
            std::span<const Table> tables);

// The constant of `type` that an operation on constants of `operand_type` gives, or nothing if it
// faults. `op` is no leaf and reads no table.
std::optional<Value> fold(Op op, Type type, Type operand_type, std::span<const Value> operands);

// Whether an operation is a fault if its last operand is `y`.
bool faults(Op op, Type type, std::int64_t y);

// `value` as a float constant holds it: rounded, and with one bit pattern for NaN.
Value float_constant(Type type, double value);
double rounded_to(Type type, double value);

// A finite `value`, clamped to the finite floats. Any other stays.
double within_float32(double value);

constexpr bool divides_integers(Op op, Type type) {
  return type == Type::int64 && (op == Op::floor_div || op == Op::mod);
}

}  // namespace flexattn::expr
