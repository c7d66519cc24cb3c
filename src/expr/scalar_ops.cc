#include "expr/scalar_ops.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/scalar.h"
#include "expr/operations.h"

namespace flexattn::expr {
namespace {

bool signs_differ(double remainder, double divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0);
}

// Every operation that reads no table.
Value compute(Op op, Type type, Type operand_type, std::span<const Value> operands) {
  const Value x = operands[0];
  const Value y = operands.size() > 1 ? operands[1] : Value{};
  const bool floats = is_floating(operand_type);
  if (op == Op::where) {
    return x.i != 0 ? y : operands[2];
  }
  if (op == Op::cast) {
    if (is_floating(type)) {
      return {.f = floats ? x.f : static_cast<double>(x.i)};
    }
    return {.i = floats ? saturate_cast<std::int64_t>(x.f) : x.i};
  }
  const Meaning& meaning = operation(op).meaning;
  if (!floats) {
    return {.i = meaning.integer(x.i, y.i) & (type == Type::boolean ? 1 : -1)};
  }
  const double result = meaning.real(x.f, y.f);
  return type == Type::boolean ? Value{.i = result != 0 ? 1 : 0} : Value{.f = result};
}

std::int64_t offset_of(const Table& table, std::span<const Value> indices) {
  std::int64_t offset = 0;
  for (int dim = 0; dim < std::ssize(indices); ++dim) {
    offset += clamp_index(indices[dim].i, table.sizes[dim]) * table.strides[dim];
  }
  return offset;
}

Value read(const Node& node, const Table& table, std::span<const Value> indices) {
  if (!table.has_elements()) {
    return {};
  }
  const std::int64_t offset = offset_of(table, indices);
  if (node.op == Op::row) {
    return {.i = offset};
  }
  if (is_floating(node.type)) {
    return {.f = load_double(table.data, table.dtype, offset)};
  }
  return {.i = load_int(table.data, table.dtype, offset)};
}

double dot_rows(const Table& x, std::int64_t x_offset, const Table& y, std::int64_t y_offset) {
  if (!x.has_elements() || !y.has_elements()) {
    return 0;
  }
  const int x_last = x.sizes.size() - 1;
  const int y_last = y.sizes.size() - 1;
  double sum = 0;
  for (std::int64_t i = 0; i < x.sizes[x_last]; ++i) {
    sum += load_double(x.data, x.dtype, x_offset + i * x.strides[x_last]) *
           load_double(y.data, y.dtype, y_offset + i * y.strides[y_last]);
  }
  return sum;
}

}  // namespace

std::int64_t int_pow(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0) {
    return 0;
  }
  std::uint64_t power = 1;
  std::uint64_t square = bits(base);
  for (std::uint64_t rest = bits(exponent); rest != 0; rest >>= 1) {
    power *= (rest & 1) != 0 ? square : 1;
    square *= square;
  }
  return wrap(power);
}

double float_mod(double x, double y) {
  const double remainder = std::fmod(x, y);
  if (remainder == 0) {
    return std::copysign(0.0, y);
  }
  return signs_differ(remainder, y) ? remainder + y : remainder;
}

// Agrees with float_mod, which floor(x / y) does not when the quotient rounds up to a whole number.
double float_floor_div(double x, double y) {
  if (y == 0) {
    return x / y;
  }
  const double remainder = std::fmod(x, y);
  const double quotient = std::round((x - remainder) / y) - (signs_differ(remainder, y) ? 1 : 0);
  return quotient == 0 ? std::copysign(0.0, x / y) : quotient;
}

Value apply(const Graph& graph, NodeId id, std::span<const Value> operands,
            std::span<const Table> tables) {
  const Node& node = graph.nodes[id];
  if (node.op == Op::read || node.op == Op::row) {
    return read(node, tables[node.table], operands);
  }
  const Node& first = graph.nodes[node.args[0]];
  if (node.op == Op::dot) {
    const Node& second = graph.nodes[node.args[1]];
    return {.f = dot_rows(tables[first.table], operands[0].i, tables[second.table], operands[1].i)};
  }
  if (node.type == Type::float32 && first.type == Type::float64 && !node.exact) {
    return {.f = within_float32(operands[0].f)};
  }
  return compute(node.op, node.type, first.type, operands);
}

bool faults(Op op, Type type, std::int64_t y) {
  const std::optional<Op> test = fault_test(op, type);
  return test && operation(*test).meaning.integer(y, 0) != 0;
}

std::optional<Value> fold(Op op, Type type, Type operand_type, std::span<const Value> operands) {
  if (faults(op, type, operands.back().i)) {
    return std::nullopt;
  }
  const Value value = compute(op, type, operand_type, operands);
  return is_floating(type) ? float_constant(type, value.f) : value;
}

Value float_constant(Type type, double value) {
  if (std::isnan(value)) {
    return {.f = std::numeric_limits<double>::quiet_NaN()};
  }
  return {.f = rounded_to(type, value)};
}

double rounded_to(Type type, double value) {
  return type == Type::float32 ? round_to_float32(value) : value;
}

double within_float32(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return std::isfinite(value) ? std::clamp(value, -kLargest, kLargest) : value;
}

}  // namespace flexattn::expr
