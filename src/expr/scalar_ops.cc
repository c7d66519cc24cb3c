#include "expr/scalar_ops.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/scalar.h"

namespace flexattn::expr {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

std::uint64_t bits(std::int64_t value) { return static_cast<std::uint64_t>(value); }
std::int64_t wrap(std::uint64_t value) { return static_cast<std::int64_t>(value); }

// A negative exponent gives the true power, truncated; 0 for a base of 0.
std::int64_t int_pow(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) {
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

bool signs_differ(double remainder, double divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0);
}

std::int64_t int_op(Op op, std::int64_t x, std::int64_t y) {
  switch (op) {
    case Op::neg:
      return wrap(0 - bits(x));
    case Op::abs:
      return x < 0 ? wrap(0 - bits(x)) : x;
    case Op::add:
      return wrap(bits(x) + bits(y));
    case Op::sub:
      return wrap(bits(x) - bits(y));
    case Op::mul:
      return wrap(bits(x) * bits(y));
    case Op::floor_div:
      return floor_div(x, y);
    case Op::mod:
      return floor_mod(x, y);
    case Op::min:
      return std::min(x, y);
    case Op::max:
      return std::max(x, y);
    case Op::pow:
      return int_pow(x, y);
    case Op::bit_not:
      return ~x;
    case Op::bit_and:
      return x & y;
    case Op::bit_or:
      return x | y;
    case Op::bit_xor:
      return x ^ y;
    case Op::shift_left:
      return bits(y) < 64 ? wrap(bits(x) << y) : 0;
    default:
      return x >> std::min<std::uint64_t>(bits(y), 63);
  }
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

double float_op(Op op, double x, double y) {
  switch (op) {
    case Op::neg:
      return -x;
    case Op::abs:
      return std::abs(x);
    case Op::add:
      return x + y;
    case Op::sub:
      return x - y;
    case Op::mul:
      return x * y;
    case Op::div:
      return x / y;
    case Op::floor_div:
      return float_floor_div(x, y);
    case Op::mod:
      return float_mod(x, y);
    case Op::min:
      return std::isunordered(x, y) ? kNan : std::min(x, y);
    case Op::max:
      return std::isunordered(x, y) ? kNan : std::max(x, y);
    case Op::pow:
      return std::pow(x, y);
    case Op::floor:
      return std::floor(x);
    case Op::exp:
      return std::exp(x);
    case Op::exp2:
      return std::exp2(x);
    case Op::log:
      return std::log(x);
    case Op::log2:
      return std::log2(x);
    case Op::sqrt:
      return std::sqrt(x);
    case Op::tanh:
      return std::tanh(x);
    case Op::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Op::sin:
      return std::sin(x);
    case Op::cos:
      return std::cos(x);
    default:
      return kNan;
  }
}

template <class T>
bool compare(Op op, T x, T y) {
  switch (op) {
    case Op::less:
      return x < y;
    case Op::less_equal:
      return x <= y;
    case Op::equal:
      return x == y;
    default:
      return x != y;
  }
}

// Every operation that reads no table.
Value compute(Op op, Type type, Type operand_type, std::span<const Value> operands) {
  const Value x = operands[0];
  const Value y = operands.size() > 1 ? operands[1] : Value{};
  const bool floats = operand_type == Type::float32;
  switch (op) {
    case Op::where:
      return x.i != 0 ? y : operands[2];
    case Op::less:
    case Op::less_equal:
    case Op::equal:
    case Op::not_equal:
      return {.i = (floats ? compare(op, x.f, y.f) : compare(op, x.i, y.i)) ? 1 : 0};
    case Op::cast:
      if (type == Type::float32) {
        return {.f = floats ? x.f : static_cast<double>(x.i)};
      }
      return {.i = floats ? saturate_cast<std::int64_t>(x.f) : x.i};
    default:
      if (floats) {
        return {.f = float_op(op, x.f, y.f)};
      }
      return {.i = int_op(op, x.i, y.i) & (type == Type::boolean ? 1 : -1)};
  }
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
  if (node.type == Type::float32) {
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
  return compute(node.op, node.type, first.type, operands);
}

std::optional<Value> fold(Op op, Type type, Type operand_type, std::span<const Value> operands) {
  if (divides_integers(op, type) && operands[1].i == 0) {
    return std::nullopt;
  }
  const Value value = compute(op, type, operand_type, operands);
  return type == Type::float32 ? float_constant(value.f) : value;
}

double apply_float(Op op, double x, double y) { return float_op(op, x, y); }

Value float_constant(double value) {
  return {.f = std::isnan(value) ? kNan : round_to_float32(value)};
}

}  // namespace flexattn::expr
