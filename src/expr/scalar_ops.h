#pragma once

// What each operation means, for one position.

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

// Op::mod and Op::floor_div on integers. The smallest integer over -1 would trap in hardware.
constexpr std::int64_t floor_mod(std::int64_t x, std::int64_t y) {
  const std::int64_t remainder = y == 0 || y == -1 ? 0 : x % y;
  return remainder != 0 && (remainder ^ y) < 0 ? remainder + y : remainder;
}
constexpr std::int64_t floor_div(std::int64_t x, std::int64_t y) {
  if (y == 0 || y == -1) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(x) * static_cast<std::uint64_t>(y));
  }
  return x / y - (x % y != 0 && (x ^ y) < 0 ? 1 : 0);
}

// The value of node `id`, which is no leaf, given the values of its operands in order. Floats are
// computed in float64 and not rounded. The value of a row is its offset in elements, in `i`.
Value apply(const Graph& graph, NodeId id, std::span<const Value> operands,
            std::span<const Table> tables);

// The constant of `type` that an operation on constants of `operand_type` gives, or nothing if it
// faults. `op` is no leaf and reads no table.
std::optional<Value> fold(Op op, Type type, Type operand_type, std::span<const Value> operands);

// An operation on one or two floats, in float64.
double apply_float(Op op, double x, double y);

// `value` as a float constant holds it: rounded to float32, and with one bit pattern for NaN.
Value float_constant(double value);

// Whether a zero second operand is a fault.
constexpr bool divides_integers(Op op, Type type) {
  return type == Type::int64 && (op == Op::floor_div || op == Op::mod);
}

}  // namespace flexattn::expr
