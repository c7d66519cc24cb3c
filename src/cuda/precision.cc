#include "cuda/precision.h"

#include <cmath>
#include <limits>

namespace flexattn::cuda {
namespace {

using expr::Graph;
using expr::Node;
using expr::NodeId;
using expr::Op;
using expr::Type;

void choose_widths(const ModDescription& mod, Precision& precision) {
  const Graph& graph = *mod.graph;
  std::vector<expr::Range> ranges(graph.nodes.size());
  expr::analyze(graph, mod.tables, mod.box, 0, ranges);
  precision.may_fault = !ranges[graph.fault].never();

  std::vector<bool> from_data(graph.result + 1);
  bool wide_data = false;
  for (NodeId id = 0; id <= graph.result; ++id) {
    const Node& node = graph.nodes[id];
    if (node.type != Type::int64) {
      continue;
    }
    from_data[id] = node.op == Op::read;
    for (const NodeId arg : node.operands()) {
      from_data[id] = from_data[id] || from_data[arg] || graph.nodes[arg].type == Type::float32;
    }
    if (!ranges[id].fits_int32()) {
      (from_data[id] ? wide_data : precision.wide_positions) = true;
    }
  }
  precision.wide.assign(graph.result + 1, false);
  for (NodeId id = 0; id <= graph.result; ++id) {
    const Node& node = graph.nodes[id];
    const bool small_element = node.op == Op::read && mod.tables[node.table].dtype != DType::i64 &&
                               mod.tables[node.table].dtype != DType::u32;
    precision.wide[id] = node.type == Type::int64 && !small_element &&
                         (precision.wide_positions || (from_data[id] && wide_data));
  }
}

// A bound on how much an absolute error in operand `index` moves the node.
double gain_of(const Graph& graph, const Node& node, int index) {
  switch (node.op) {
    case Op::neg:
    case Op::abs:
    case Op::add:
    case Op::sub:
    case Op::min:
    case Op::max:
    case Op::where:
    case Op::tanh:
    case Op::sigmoid:
    case Op::sin:
    case Op::cos:
      return 1;
    case Op::mul:
    case Op::div:
      if (const Node& other = graph.nodes[node.args[1 - index]]; other.op == Op::constant) {
        if (node.op == Op::mul) {
          return std::abs(other.constant.f);
        }
        if (index == 0) {
          return 1 / std::abs(other.constant.f);
        }
      }
      [[fallthrough]];
    default:
      return std::numeric_limits<double>::infinity();
  }
}

void choose_accuracy(const ModDescription& mod, Precision& precision) {
  const Graph& graph = *mod.graph;
  std::vector<double> gain(graph.result + 1);
  std::vector<bool> feeds_step(graph.result + 1);
  gain[graph.result] = 1;
  precision.accuracy.assign(graph.result + 1, Accuracy::usual);
  for (NodeId id = graph.result; id >= 0; --id) {
    const Node& node = graph.nodes[id];
    if (node.exact) {
      precision.accuracy[id] = Accuracy::exact;
    } else if (feeds_step[id]) {
      precision.accuracy[id] = Accuracy::precise;
    } else if (mod.dtype != DType::f32 && gain[id] <= kMostGain) {
      precision.accuracy[id] = Accuracy::rough;
    }
    const bool step = node.type != Type::float32 || node.op == Op::floor ||
                      node.op == Op::floor_div || node.op == Op::mod;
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
  choose_widths(mod, precision);
  choose_accuracy(mod, precision);
  return precision;
}

}  // namespace flexattn::cuda
