#include "expr/compile.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "expr/builder.h"
#include "expr/fault.h"
#include "expr/names.h"
#include "expr/narrow.h"
#include "expr/operations.h"
#include "expr/term.h"

namespace flexattn::expr {
namespace {

// Visits a shared term once, and keeps its own stack.
NodeId add_terms(Builder& builder, const Term& root) {
  std::unordered_map<const Term*, NodeId> ids;
  std::vector<const Term*> path = {&root};
  std::vector<NodeId> args;
  while (!path.empty()) {
    const Term& term = *path.back();
    args.clear();
    for (const Expr& arg : term.args) {
      const auto known = ids.find(&term_of(arg));
      if (known == ids.end()) {
        path.push_back(&term_of(arg));
        break;
      }
      args.push_back(known->second);
    }
    if (args.size() < term.args.size()) {
      continue;
    }
    if (term.op == Op::constant) {
      ids[&term] = builder.constant(term.type, term.constant);
    } else if (term.table) {
      ids[&term] = builder.read(term.op, term.type, *term.table, args);
    } else {
      ids[&term] = builder.add(term.op, term.type, args);
    }
    path.pop_back();
  }
  return ids[&root];
}

// Which nodes reach a step.
std::vector<bool> find_feeders(std::span<const Node> nodes) {
  std::vector<bool> feeds_step(nodes.size());
  for (std::size_t id = nodes.size(); id-- > 0;) {
    if (feeds_step[id] || is_step(nodes[id])) {
      for (const NodeId arg : nodes[id].operands()) {
        feeds_step[arg] = true;
      }
    }
  }
  return feeds_step;
}

void mark_exact(Graph& graph) {
  const std::vector<bool> feeds_step = find_feeders(std::span(graph.nodes).first(graph.result + 1));
  for (NodeId id = 0; id <= graph.result; ++id) {
    Node& node = graph.nodes[id];
    node.exact = is_floating(node.type) && feeds_step[id] && (node.uses & kUsesScore) == 0;
  }
}

}  // namespace

Graph compile(const Expr& result) {
  Builder builder;
  std::array<NodeId, 2> roots = {add_terms(builder, term_of(result))};
  // First, so that the fault depends on the simplified result alone, not on how it was written.
  builder.keep_only(std::span(roots).first(1));
  while (narrow(builder, roots[0], find_feeders(builder.nodes()))) {
  }
  roots[1] = add_fault(builder, roots[0]);
  builder.keep_only(roots);

  Graph graph{.nodes = builder.nodes(),
              .captures = builder.captures(),
              .names = distinct_names(builder.captures()),
              .result = roots[0],
              .fault = roots[1]};
  mark_exact(graph);
  return graph;
}

Expr instantiate(const Graph& graph, const std::array<Expr, 5>& leaves) {
  std::vector<Expr> values;
  std::vector<Expr> args;
  for (const Node& node : std::span(graph.nodes).first(graph.result + 1)) {
    args.clear();
    for (const NodeId arg : node.operands()) {
      args.push_back(values[arg]);
    }
    if (node.op < Op::constant) {
      values.push_back(leaves[static_cast<std::size_t>(node.op)]);
    } else if (node.op == Op::constant) {
      values.push_back(make_constant(node.type, node.constant));
    } else if (node.table >= 0) {
      values.push_back(make_term(node.op, node.type, args, graph.captures[node.table]));
    } else {
      values.push_back(make_term(node.op, node.type, args));
    }
  }
  return values.back();
}

}  // namespace flexattn::expr
