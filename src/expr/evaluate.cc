#include "expr/evaluate.h"

#include <array>

#include "core/check.h"
#include "expr/scalar_ops.h"

namespace flexattn::expr {
namespace {

constexpr NodeId kNone = -1;

Value value_of(const Graph& graph, NodeId id, std::span<const Table> tables,
               const Position& position, double score, std::span<const Value> values) {
  const Node& node = graph.nodes[id];
  switch (node.op) {
    case Op::score:
      return {.f = score};
    case Op::b:
      return {.i = position.b};
    case Op::h:
      return {.i = position.h};
    case Op::q:
      return {.i = position.q};
    case Op::kv:
      return {.i = position.kv};
    case Op::constant:
      return node.constant;
    default:
      break;
  }
  if (node.arg_count <= 2) {
    // The common case, kept apart because clearing the longer array costs more than most
    // operations.
    const std::array<Value, 2> operands = {values[node.args[0]], values[node.args[1]]};
    return apply(graph, id, {operands.data(), node.arg_count}, tables);
  }
  std::array<Value, kMaxRank> operands;
  for (int i = 0; i < node.arg_count; ++i) {
    operands[i] = values[node.args[i]];
  }
  return apply(graph, id, {operands.data(), node.arg_count}, tables);
}

// The first dimension in which a read or row is out of range, or -1.
int bad_dimension(const Node& node, const Dims& sizes, std::span<const Value> values) {
  for (int dim = 0; dim < node.arg_count; ++dim) {
    const std::int64_t index = values[node.args[dim]].i;
    if (index < -sizes[dim] || index >= sizes[dim]) {
      return dim;
    }
  }
  return -1;
}

// The faulting node whose value node `id` uses, given those of the nodes before it.
NodeId culprit_of(const Graph& graph, NodeId id, std::span<const Table> tables,
                  std::span<const Value> values, std::span<const NodeId> culprits) {
  const Node& node = graph.nodes[id];
  if (node.op == Op::where && culprits[node.args[0]] == kNone) {
    return culprits[node.args[values[node.args[0]].i != 0 ? 1 : 2]];
  }
  if (node.type == Type::boolean && (node.op == Op::bit_and || node.op == Op::bit_or)) {
    const std::int64_t deciding = node.op == Op::bit_or ? 1 : 0;
    for (const NodeId arg : node.operands()) {
      if (culprits[arg] == kNone && values[arg].i == deciding) {
        return kNone;
      }
    }
  }
  for (const NodeId arg : node.operands()) {
    if (culprits[arg] != kNone) {
      return culprits[arg];
    }
  }
  const bool culprit = node.table >= 0 ? bad_dimension(node, tables[node.table].sizes, values) >= 0
                                       : faults(node.op, node.type, values[node.args[1]].i);
  return culprit ? id : kNone;
}

}  // namespace

std::vector<Table> live_tables(const Graph& graph) {
  std::vector<Table> tables;
  tables.reserve(graph.captures.size());
  for (const Captured& captured : graph.captures) {
    tables.push_back(Table::of(captured.values()));
  }
  return tables;
}

void evaluate(const Graph& graph, std::span<const Table> tables, const Position& position,
              double score, std::span<Value> values) {
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    values[id] = value_of(graph, id, tables, position, score, values);
    if (graph.nodes[id].exact) {
      values[id].f = rounded_to(graph.nodes[id].type, values[id].f);
    }
  }
}

void throw_fault(const Graph& graph, std::span<const Table> tables, const Position& position,
                 double score) {
  std::vector<Value> values(graph.nodes.size());
  evaluate(graph, tables, position, score, values);
  std::vector<NodeId> culprits(graph.result + 1, kNone);
  for (NodeId id = 0; id <= graph.result; ++id) {
    culprits[id] = culprit_of(graph, id, tables, values, culprits);
  }

  const char* mod =
      graph.nodes[graph.result].type == Type::boolean ? "the mask mod" : "the score mod";
  const std::string at = concat(" at b = ", position.b, ", h = ", position.h, ", q = ", position.q,
                                ", kv = ", position.kv);
  if (culprits[graph.result] == kNone) {
    // A kernel's float32 score can take another branch than the one given here.
    std::string names;
    for (const std::string& name : graph.names) {
      names += concat(names.empty() ? "; it reads '" : ", '", name, "'");
    }
    fail(ErrorCode::mod_fault, mod,
         " reads a table out of range, or has an integer divisor of zero or a negative integer "
         "exponent",
         at, names);
  }
  const Node& node = graph.nodes[culprits[graph.result]];
  if (node.op == Op::pow) {
    fail(ErrorCode::mod_fault, mod, " raises the integer ", values[node.args[0]].i,
         " to the negative power ", values[node.args[1]].i, at,
         ": make the base a float, as in 2.0 ** x");
  }
  if (node.table < 0) {
    fail(ErrorCode::mod_fault, mod, " divides the integer ", values[node.args[0]].i, " by zero",
         at);
  }
  const Dims& sizes = tables[node.table].sizes;
  const int dim = bad_dimension(node, sizes, values);
  fail(ErrorCode::mod_fault, mod, " reads table '", graph.names[node.table], "' of sizes ", sizes,
       " out of range: index ", values[node.args[dim]].i, " in dimension ", dim, at);
}

}  // namespace flexattn::expr
