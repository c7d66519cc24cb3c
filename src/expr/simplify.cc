#include "expr/simplify.h"

#include <array>
#include <cmath>

#include "expr/scalar_ops.h"

namespace flexattn::expr {
namespace {

using Rewrite = std::optional<NodeId>;

constexpr std::int64_t kMaxExpandedIntPower = 8;
constexpr std::int64_t kMaxExpandedFloatPower = 4;

// `replacement`, unless a fault of the operand that it drops would be lost.
Rewrite dropping(const Builder& builder, NodeId dropped, NodeId replacement) {
  return builder.may_fault(dropped) ? Rewrite() : replacement;
}

Rewrite fold_constants(Builder& builder, const Node& node) {
  std::array<Value, kMaxRank> values;
  for (int i = 0; i < node.arg_count; ++i) {
    const Node operand = builder.node(node.args[i]);
    if (operand.op != Op::constant) {
      return {};
    }
    values[i] = operand.constant;
  }
  const Type operand_type = builder.node(node.args[0]).type;
  const auto value = fold(node.op, node.type, operand_type, {values.data(), node.arg_count});
  return value ? builder.constant(node.type, *value) : Rewrite();
}

// For exponent >= 1.
NodeId multiply_out(Builder& builder, Type type, NodeId base, std::int64_t exponent) {
  if (exponent == 1) {
    return base;
  }
  const NodeId half = multiply_out(builder, type, base, exponent / 2);
  const NodeId square = builder.add(Op::mul, type, {half, half});
  return exponent % 2 == 0 ? square : builder.add(Op::mul, type, {square, base});
}

Rewrite simplify_not(Builder& builder, const Node& x) {
  if (x.op == Op::equal || x.op == Op::not_equal) {
    return builder.add(x.op == Op::equal ? Op::not_equal : Op::equal, x.type, x.operands());
  }
  // Not for floats, where a NaN fails a comparison and its opposite alike.
  if ((x.op == Op::less || x.op == Op::less_equal) && builder.node(x.args[0]).type == Type::int64) {
    return builder.add(x.op == Op::less ? Op::less_equal : Op::less, x.type,
                       {x.args[1], x.args[0]});
  }
  return {};
}

// Every type holds 0 and 1, and a float64 holds all that a float32 would of any value.
Rewrite merge_casts(Builder& builder, const Node& inner, Type type) {
  const Type source = builder.node(inner.args[0]).type;
  const bool through_float64 =
      inner.type == Type::float64 && (source == Type::float32 || type == Type::float32);
  if (source != Type::boolean && !through_float64) {
    return {};
  }
  return source == type ? inner.args[0] : builder.add(Op::cast, type, {inner.args[0]});
}

Rewrite simplify_unary(Builder& builder, const Node& node) {
  const Node x = builder.node(node.args[0]);
  switch (node.op) {
    case Op::neg:
      return x.op == Op::neg ? x.args[0] : Rewrite();
    case Op::bit_not:
      return x.op == Op::bit_not ? x.args[0] : simplify_not(builder, x);
    case Op::abs:
      return x.op == Op::abs || x.op == Op::neg ? builder.add(Op::abs, node.type, {x.args[0]})
                                                : Rewrite();
    case Op::floor:
    case Op::stop_gradient:
      return x.op == node.op ? node.args[0] : Rewrite();
    case Op::cast:
      return x.op == Op::cast ? merge_casts(builder, x, node.type) : Rewrite();
    default:
      return {};
  }
}

Rewrite simplify_where(Builder& builder, const Node& node) {
  const Node condition = builder.node(node.args[0]);
  if (condition.op == Op::constant) {
    return node.args[condition.constant.i != 0 ? 1 : 2];
  }
  if (condition.op == Op::bit_not) {
    return builder.add(Op::where, node.type, {condition.args[0], node.args[2], node.args[1]});
  }
  if (node.args[1] == node.args[2]) {
    return dropping(builder, node.args[0], node.args[1]);
  }
  if (node.type == Type::boolean && builder.node(node.args[1]).op == Op::constant &&
      builder.node(node.args[2]).op == Op::constant) {
    return builder.node(node.args[1]).constant.i != 0
               ? node.args[0]
               : builder.add(Op::bit_not, Type::boolean, {node.args[0]});
  }
  return {};
}

// x op x, for booleans and integers.
Rewrite simplify_same_operands(Builder& builder, const Node& node) {
  const NodeId x = node.args[0];
  switch (node.op) {
    case Op::min:
    case Op::max:
    case Op::bit_and:
    case Op::bit_or:
      return x;
    case Op::sub:
    case Op::bit_xor:
    case Op::less:
    case Op::not_equal:
      return dropping(builder, x, builder.constant(node.type, {}));
    case Op::less_equal:
    case Op::equal:
      return dropping(builder, x, builder.boolean(true));
    default:
      return {};
  }
}

Rewrite simplify_boolean_constant(Builder& builder, const Node& node, bool constant) {
  const NodeId x = node.args[0];
  if (node.op == Op::bit_xor) {
    return constant ? builder.add(Op::bit_not, Type::boolean, {x}) : x;
  }
  // A constant that decides the result hides any fault of x.
  return constant == (node.op == Op::bit_or) ? node.args[1] : x;
}

// x & (x & y) is x & y, and so for `|`. Combined masks often repeat a condition.
Rewrite absorb(const Builder& builder, const Node& node) {
  if (node.op != Op::bit_and && node.op != Op::bit_or) {
    return {};
  }
  for (const int side : {0, 1}) {
    const Node inner = builder.node(node.args[side]);
    const NodeId other = node.args[1 - side];
    if (inner.op == node.op && (inner.args[0] == other || inner.args[1] == other)) {
      return node.args[side];
    }
  }
  return {};
}

// Whether one operand is computed from the query alone, and the other from the key.
bool joins_query_and_key(const Builder& builder, const Node& node) {
  const Node x = builder.node(node.args[0]);
  const Node y = builder.node(node.args[1]);
  constexpr int kBoth = kUsesQ | kUsesKv;
  return x.arg_count > 0 && y.arg_count > 0 && (node.uses & kBoth) == kBoth &&
         (x.uses & y.uses & kBoth) == 0 && (x.uses & kBoth) != kBoth && (y.uses & kBoth) != kBoth;
}

// (x + a) + b is x + (a + b), since integers wrap. Composed mods pile up such offsets. And
// (f(q) - g(kv)) + b is (f(q) + b) - g(kv), which spares each pair an addition.
Rewrite merge_offsets(Builder& builder, const Node& node) {
  const Node inner = builder.node(node.args[0]);
  if (inner.op == Op::sub && joins_query_and_key(builder, inner)) {
    const NodeId moved = builder.add(node.op, Type::int64, {inner.args[0], node.args[1]});
    return builder.add(Op::sub, Type::int64, {moved, inner.args[1]});
  }
  if ((inner.op != Op::add && inner.op != Op::sub) ||
      builder.node(inner.args[1]).op != Op::constant) {
    return {};
  }
  const NodeId first = builder.add(inner.op, Type::int64, {builder.integer(0), inner.args[1]});
  const NodeId sum = builder.add(node.op, Type::int64, {first, node.args[1]});
  if (builder.node(sum).constant.i < 0) {
    return builder.add(Op::sub, Type::int64,
                       {inner.args[0], builder.add(Op::neg, Type::int64, {sum})});
  }
  return builder.add(Op::add, Type::int64, {inner.args[0], sum});
}

Rewrite simplify_int_power(Builder& builder, NodeId x, std::int64_t exponent) {
  if (exponent == 0) {
    return dropping(builder, x, builder.integer(1));
  }
  return exponent > 0 && exponent <= kMaxExpandedIntPower
             ? multiply_out(builder, Type::int64, x, exponent)
             : Rewrite();
}

Rewrite simplify_int_constant(Builder& builder, const Node& node, std::int64_t constant) {
  const NodeId x = node.args[0];
  switch (node.op) {
    case Op::add:
    case Op::sub:
      return constant == 0 ? x : merge_offsets(builder, node);
    case Op::mul:
      if (constant == 0) {
        return dropping(builder, x, node.args[1]);
      }
      [[fallthrough]];
    case Op::floor_div:
      if (constant == -1) {
        return builder.add(Op::neg, Type::int64, {x});
      }
      return constant == 1 ? x : Rewrite();
    case Op::mod:
      return constant == 1 || constant == -1 ? dropping(builder, x, builder.integer(0)) : Rewrite();
    case Op::pow:
      return simplify_int_power(builder, x, constant);
    case Op::bit_and:
      if (constant == 0) {
        return dropping(builder, x, node.args[1]);
      }
      return constant == -1 ? x : Rewrite();
    case Op::bit_or:
    case Op::bit_xor:
    case Op::shift_left:
    case Op::shift_right:
      return constant == 0 ? x : Rewrite();
    case Op::not_equal: {
      const Node cast = builder.node(x);
      const bool from_boolean =
          cast.op == Op::cast && builder.node(cast.args[0]).type == Type::boolean;
      return from_boolean && constant == 0 ? cast.args[0] : Rewrite();
    }
    default:
      return {};
  }
}

Rewrite simplify_float_power(Builder& builder, NodeId x, double exponent) {
  const Type type = builder.node(x).type;
  if (exponent == 0) {
    return dropping(builder, x, builder.constant(type, {.f = 1}));
  }
  // Beyond a square the product rounds twice, which would show in an exact node. A value that
  // depends on the score is never one.
  const bool inexact = (builder.node(x).uses & kUsesScore) != 0;
  const double largest = inexact ? kMaxExpandedFloatPower : 2;
  if (exponent >= 1 && exponent <= largest && exponent == std::floor(exponent)) {
    return multiply_out(builder, type, x, static_cast<std::int64_t>(exponent));
  }
  return {};
}

Rewrite simplify_float_constant(Builder& builder, const Node& node, double constant) {
  const NodeId x = node.args[0];
  switch (node.op) {
    case Op::add:
    case Op::sub:
      // -0.0 + 0.0 is 0.0, so only one of the zeros is neutral.
      return constant == 0 && std::signbit(constant) == (node.op == Op::add) ? x : Rewrite();
    case Op::mul:
      return constant == 1 ? x : Rewrite();
    case Op::div: {
      // Only a power of two has an exact reciprocal.
      int exponent = 0;
      if (std::abs(std::frexp(constant, &exponent)) != 0.5 ||
          !std::isnormal(static_cast<float>(1 / constant))) {
        return {};
      }
      return builder.add(Op::mul, node.type, {x, builder.constant(node.type, {.f = 1 / constant})});
    }
    case Op::pow:
      return simplify_float_power(builder, x, constant);
    default:
      return {};
  }
}

Rewrite simplify_binary(Builder& builder, const Node& node) {
  const Node x = builder.node(node.args[0]);
  const Node y = builder.node(node.args[1]);
  if (x.type == Type::row) {
    return {};
  }
  if (is_floating(x.type)) {
    return y.op == Op::constant ? simplify_float_constant(builder, node, y.constant.f) : Rewrite();
  }
  if (y.op == Op::constant) {
    return x.type == Type::boolean ? simplify_boolean_constant(builder, node, y.constant.i != 0)
                                   : simplify_int_constant(builder, node, y.constant.i);
  }
  if (node.op == Op::sub && x.op == Op::constant && x.constant.i == 0) {
    return builder.add(Op::neg, Type::int64, {node.args[1]});
  }
  return node.args[0] == node.args[1] ? simplify_same_operands(builder, node)
                                      : absorb(builder, node);
}

}  // namespace

std::optional<NodeId> simplify(Builder& builder, const Node& node) {
  if (const Rewrite folded = fold_constants(builder, node)) {
    return folded;
  }
  if (node.op == Op::where) {
    return simplify_where(builder, node);
  }
  return node.arg_count == 1 ? simplify_unary(builder, node) : simplify_binary(builder, node);
}

}  // namespace flexattn::expr
