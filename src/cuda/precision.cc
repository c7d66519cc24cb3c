#include "cuda/precision.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "expr/operations.h"

namespace flexattn::cuda {
namespace {

using expr::Graph;
using expr::Node;
using expr::NodeId;
using expr::Op;
using expr::Shape;
using expr::Type;

std::vector<NodeId> roots_of(const ModDescription& mod) {
  std::vector<NodeId> roots = {mod.graph->result};
  if (mod.derivative != nullptr) {
    roots.push_back(mod.derivative->slope);
    for (const expr::TableTerm& term : mod.derivative->terms) {
      roots.insert(roots.end(),
                   {term.factor, term.entry, term.partner >= 0 ? term.partner_entry : term.entry});
    }
  }
  return roots;
}

std::vector<bool> needed_by(const Graph& graph, const std::vector<NodeId>& roots) {
  const NodeId last = std::ranges::max(roots);
  std::vector<bool> needed(last + 1);
  for (const NodeId root : roots) {
    needed[root] = true;
  }
  for (NodeId id = last; id >= 0; --id) {
    for (const NodeId arg : graph.nodes[id].operands()) {
      needed[arg] = needed[arg] || needed[id];
    }
  }
  return needed;
}

void choose_widths(const ModDescription& mod, Precision& precision) {
  const Graph& graph = *mod.graph;
  std::vector<expr::Range> ranges(graph.nodes.size());
  expr::analyze(graph, mod.tables, mod.box, 0, ranges);
  precision.may_fault = !ranges[graph.fault].never();

  std::vector<bool> from_data(precision.needed.size());
  bool wide_data = false;
  for (NodeId id = 0; id < std::ssize(precision.needed); ++id) {
    const Node& node = graph.nodes[id];
    if (node.type != Type::int64 || !precision.needed[id]) {
      continue;
    }
    from_data[id] = node.op == Op::read;
    for (const NodeId arg : node.operands()) {
      from_data[id] = from_data[id] || from_data[arg] || expr::is_floating(graph.nodes[arg].type);
    }
    if (!ranges[id].fits_int32()) {
      (from_data[id] ? wide_data : precision.wide_positions) = true;
    }
  }
  precision.wide.assign(precision.needed.size(), false);
  for (NodeId id = 0; id < std::ssize(precision.needed); ++id) {
    const Node& node = graph.nodes[id];
    const bool small_element = node.op == Op::read && mod.tables[node.table].dtype != DType::i64 &&
                               mod.tables[node.table].dtype != DType::u32;
    precision.wide[id] = node.type == Type::int64 && !small_element &&
                         (precision.wide_positions || (from_data[id] && wide_data));
  }
}

// A bound on how much an absolute error in operand `index` moves the node.
double gain_of(const Graph& graph, const Node& node, int index) {
  constexpr double kUnbounded = std::numeric_limits<double>::infinity();
  switch (expr::is_operation(node.op) ? expr::operation(node.op).shape : Shape::other) {
    case Shape::copy:
    case Shape::choice:
    case Shape::sum:
    case Shape::saturating:
    case Shape::periodic:
      return 1;
    case Shape::product: {
      const Node& other = graph.nodes[node.args[1 - index]];
      if (node.op == Op::mul && node.args[0] == node.args[1] && other.op == Op::tanh) {
        return 1;
      }
      if (other.op != Op::constant || (node.op == Op::div && index == 1)) {
        return kUnbounded;
      }
      return std::abs(node.op == Op::mul ? other.constant.f : 1 / other.constant.f);
    }
    default:
      return kUnbounded;
  }
}

void choose_accuracy(const ModDescription& mod, Precision& precision) {
  const Graph& graph = *mod.graph;
  std::vector<double> gain(precision.needed.size());
  std::vector<bool> feeds_step(precision.needed.size());
  for (const NodeId root : roots_of(mod)) {
    gain[root] = 1;
  }
  precision.accuracy.assign(precision.needed.size(), Accuracy::usual);
  for (auto id = static_cast<NodeId>(precision.needed.size()) - 1; id >= 0; --id) {
    if (!precision.needed[id]) {
      continue;
    }
    const Node& node = graph.nodes[id];
    if (node.exact) {
      precision.accuracy[id] = Accuracy::exact;
    } else if (feeds_step[id]) {
      precision.accuracy[id] = Accuracy::precise;
    } else if (mod.dtype != DType::f32 && gain[id] <= kMostGain) {
      precision.accuracy[id] = Accuracy::rough;
    }
    const bool step = expr::is_step(node);
    for (int index = 0; index < node.arg_count; ++index) {
      const NodeId arg = node.args[index];
      gain[arg] += gain[id] * gain_of(graph, node, index);
      feeds_step[arg] = feeds_step[arg] || feeds_step[id] || step;
    }
  }
}

}  // namespace

Precision choose_precision(const ModDescription& mod) {
  Precision precision;
  precision.needed = needed_by(*mod.graph, roots_of(mod));
  choose_widths(mod, precision);
  choose_accuracy(mod, precision);
  return precision;
}

}  // namespace flexattn::cuda
