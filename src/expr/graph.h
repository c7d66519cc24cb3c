#pragma once

// The one form of a mod that every other part of the library reads.

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "flexattn/expr.h"
#include "flexattn/tensor.h"

namespace flexattn::expr {

inline constexpr int kMaxNodes = 4096;  // In one graph, the nodes of its fault included.

enum class Type : std::uint8_t {
  boolean,
  int64,
  float32,
  row,  // The last dimension of a table. Only `dot` takes it.
  float64,
};

constexpr bool is_floating(Type type) { return type == Type::float32 || type == Type::float64; }

// Casts are explicit nodes, so the operands of an operation have one type, unless said otherwise.
// Each one from `dot` on has a row in expr/operations.cc, in this order, which defines it.
enum class Op : std::uint8_t {
  // Leaves.
  score,
  b,
  h,
  q,
  kv,
  constant,
  // Tables. Operands are int64 indices: negative ones count from the end, then all are clamped.
  // A table without elements reads as 0.
  read,  // One index per dimension.
  row,   // One index per dimension but the last.
  dot,   // Of two rows of one length, as a float.
  // Integers or floats.
  neg,
  abs,
  add,
  sub,
  mul,
  floor_div,
  mod,
  min,
  max,
  pow,
  // Booleans or integers.
  bit_not,
  bit_and,
  bit_or,
  bit_xor,
  // Integers.
  shift_left,
  shift_right,
  // Integers or floats, with a boolean result. `a > b` is stored as `b < a`.
  less,
  less_equal,
  equal,
  not_equal,
  // A boolean, then two operands of the result's type.
  where,
  // Floats.
  div,
  floor,
  exp,
  exp2,
  log,
  log2,
  sqrt,
  tanh,
  sigmoid,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  asinh,
  acosh,
  atanh,
  erf,
  erfc,
  log1p,
  expm1,
  atan2,
  hypot,
  stop_gradient,
  // The last. From the operand's type to the node's, which is an integer or a float. Float to
  // integer truncates and saturates, and NaN gives 0. A cast to boolean is `not_equal` with 0.
  // Unless it is exact, a cast from float64 to float32 keeps a finite value finite.
  cast,
};

// Bits of Node::uses.
inline constexpr std::uint8_t kUsesScore = 1;
inline constexpr std::uint8_t kUsesB = 2;
inline constexpr std::uint8_t kUsesH = 4;
inline constexpr std::uint8_t kUsesQ = 8;
inline constexpr std::uint8_t kUsesKv = 16;

using NodeId = std::int32_t;

// A node's value: booleans (0 or 1) and integers in `i`, floats in `f`.
struct Value {
  std::int64_t i = 0;
  double f = 0;
};

struct Node {
  Op op = Op::constant;
  Type type = Type::boolean;
  std::uint8_t arg_count = 0;
  std::uint8_t uses = 0;  // The leaves that it depends on.
  // A float that does not depend on the score, and feeds a comparison, floor, floor_div, mod or
  // integer cast. One wrong bit in it can hide a key or pick another table entry, so every reader
  // computes it as apply() does and rounds it to its type: no approximations, no fused operations.
  bool exact = false;
  std::int32_t table = -1;  // For read and row: an index into Graph::captures.
  std::array<NodeId, kMaxRank> args{};
  Value constant;  // A float32 constant holds a float32 value.

  std::span<const NodeId> operands() const { return {args.data(), arg_count}; }
};

// For nodes of two graphs. Constants must have the same bits.
inline bool same_node(const Node& a, const Node& b) {
  return a.op == b.op && a.type == b.type && a.exact == b.exact && a.table == b.table &&
         a.args == b.args && a.constant.i == b.constant.i &&
         std::bit_cast<std::uint64_t>(a.constant.f) == std::bit_cast<std::uint64_t>(b.constant.f);
}

// Simplified, without duplicate or unused nodes, and with operands before their users.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Captured> captures;
  std::vector<std::string> names;  // One distinct identifier per capture.
  // boolean for a mask mod, float32 for a score mod. The nodes up to here are all that it needs.
  NodeId result = 0;
  // boolean: true where `result` uses an out-of-range read, a zero integer divisor or a negative
  // integer exponent. It is made of ordinary nodes, so range analysis rules faults out, and
  // backends find them, with no code of their own. It holds table sizes as constants.
  NodeId fault = 0;

  // The leaves that the mod depends on. `fault` is made from the result's nodes, so it adds none.
  std::uint8_t uses() const { return nodes[result].uses; }
};

}  // namespace flexattn::expr
