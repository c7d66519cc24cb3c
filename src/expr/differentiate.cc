#include "expr/differentiate.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "expr/builder.h"
#include "expr/scalar_ops.h"

namespace flexattn::expr {
namespace {

// The derivative of a node by the one that is being varied.
struct Tangent {
  NodeId node = -1;       // -1 if it is zero everywhere.
  bool selected = false;  // It is zero wherever some selection took another side.

  bool zero() const { return node < 0; }
};

// Works forwards from each varied node, so a `where` stays a selection. Working backwards would
// multiply the unselected side's derivative by zero, and turn its infinities into NaN.
class Differentiator {
 public:
  explicit Differentiator(const Graph& graph) : source_(graph) {
    for (const Node& node : graph.nodes) {
      std::array<NodeId, kMaxRank> args{};
      std::ranges::transform(node.operands(), args.begin(), [&](NodeId id) { return ids_[id]; });
      const std::span<const NodeId> operands(args.data(), node.arg_count);
      ids_.push_back(node.op == Op::constant ? builder_.constant(node.type, node.constant)
                     : node.table >= 0
                         ? builder_.read(node.op, node.type, graph.captures[node.table], operands)
                         : builder_.add(node.op, node.type, operands));
    }
  }

  Derivative run(std::span<const std::int32_t> learned) {
    const auto wanted = [&](const Node& node) {
      return std::ranges::count(learned, node.table) > 0 &&
             source_.captures[node.table].values().numel() > 0;
    };
    Derivative result;
    result.slope = number(0);
    for (NodeId id = 0; id <= source_.result; ++id) {
      const Node& node = source_.nodes[id];
      const auto side = [&](int i) -> const Node& { return source_.nodes[node.args[i]]; };
      const bool read = node.op == Op::read && wanted(node);
      const bool dot = node.op == Op::dot && (wanted(side(0)) || wanted(side(1)));
      const Tangent factor = node.op == Op::score || read || dot ? vary(id) : Tangent{};
      if (factor.zero()) {
        continue;
      }
      if (node.op == Op::score) {
        result.slope = factor.node;
      } else if (read) {
        result.terms.push_back({node.table, entry(node), factor.node});
      }
      for (int i = 0; dot && i < 2; ++i) {
        if (wanted(side(i)) && source_.captures[side(1 - i).table].values().numel() > 0) {
          result.terms.push_back(
              {side(i).table, entry(side(i)), factor.node, side(1 - i).table, entry(side(1 - i))});
        }
      }
    }
    result.graph = {builder_.nodes(), source_.captures, source_.names, ids_[source_.result],
                    ids_[source_.fault]};
    for (std::size_t id = 0; id < ids_.size(); ++id) {
      result.graph.nodes[ids_[id]].exact |= source_.nodes[id].exact;
    }
    return result;
  }

 private:
  NodeId number(double value) { return builder_.constant(Type::float32, float_constant(value)); }
  NodeId real(Op op, std::initializer_list<NodeId> args) {
    return builder_.add(op, Type::float32, args);
  }
  NodeId integer(Op op, std::initializer_list<NodeId> args) {
    return builder_.add(op, Type::int64, args);
  }
  NodeId test(Op op, NodeId x, NodeId y) { return builder_.add(op, Type::boolean, {x, y}); }
  NodeId value_of(Tangent tangent) { return tangent.zero() ? number(0) : tangent.node; }

  // With the indices wrapped and clamped, as the read itself does.
  NodeId entry(const Node& read) {
    const Dims& sizes = source_.captures[read.table].values().sizes();
    const NodeId zero = builder_.integer(0);
    NodeId total = zero;
    for (int dim = 0; dim < read.arg_count; ++dim) {
      const NodeId size = builder_.integer(sizes[dim]);
      NodeId index = ids_[read.args[dim]];
      index =
          integer(Op::where, {test(Op::less, index, zero), integer(Op::add, {index, size}), index});
      index = integer(Op::min, {integer(Op::max, {index, zero}), builder_.integer(sizes[dim] - 1)});
      total = dim == 0 ? index : integer(Op::add, {integer(Op::mul, {total, size}), index});
    }
    return total;
  }

  Tangent vary(NodeId varied) {
    std::vector<Tangent> tangents(source_.result + 1);
    tangents[varied] = {number(1)};
    for (NodeId id = varied + 1; id <= source_.result; ++id) {
      const Node& node = source_.nodes[id];
      std::array<Tangent, kMaxRank> in{};
      std::ranges::transform(node.operands(), in.begin(),
                             [&](NodeId arg) { return tangents[arg]; });
      if (node.type == Type::float32 && !std::ranges::all_of(in, &Tangent::zero)) {
        tangents[id] = chain(node, ids_[id], in);
      }
    }
    return tangents[source_.result];
  }

  Tangent times(Tangent tangent, NodeId local) {
    if (tangent.zero()) {
      return tangent;
    }
    if (is_one(builder_.node(tangent.node))) {
      return {local};
    }
    const NodeId product = real(Op::mul, {tangent.node, local});
    if (!tangent.selected || builder_.node(local).op == Op::constant) {
      return {product, tangent.selected};
    }
    return {real(Op::where, {test(Op::equal, tangent.node, number(0)), number(0), product}), true};
  }

  Tangent plus(Tangent a, Tangent b) {
    if (a.zero() || b.zero()) {
      return a.zero() ? b : a;
    }
    return {real(Op::add, {a.node, b.node}), a.selected && b.selected};
  }

  Tangent negated(Tangent tangent) { return times(tangent, number(-1)); }

  Tangent select(NodeId condition, Tangent a, Tangent b) {
    return {real(Op::where, {condition, value_of(a), value_of(b)}), true};
  }

  // `a` where x < y, `b` where y < x.
  Tangent order(NodeId x, NodeId y, Tangent a, Tangent b, Tangent tie) {
    return select(test(Op::less, x, y), a, select(test(Op::less, y, x), b, tie));
  }

  Tangent power(NodeId x, NodeId y, NodeId result, Tangent dx, Tangent dy) {
    const NodeId zero = number(0);
    const NodeId by_base = real(Op::mul, {y, real(Op::pow, {x, real(Op::sub, {y, number(1)})})});
    const NodeId by_exponent = real(Op::mul, {result, real(Op::log, {x})});
    return plus(times(dx, real(Op::where, {test(Op::equal, y, zero), zero, by_base})),
                times(dy, real(Op::where, {test(Op::equal, x, zero), zero, by_exponent})));
  }

  // `result` is the node itself, and `in` the tangents of its operands.
  Tangent chain(const Node& node, NodeId result, const std::array<Tangent, kMaxRank>& in) {
    const NodeId x = ids_[node.args[0]];
    const NodeId y = ids_[node.args[node.arg_count - 1]];
    const NodeId one = number(1);
    const Tangent dx = in[0];
    const Tangent dy = in[1];
    switch (node.op) {
      case Op::neg:
        return negated(dx);
      case Op::abs:
        return order(x, number(0), negated(dx), dx, {});
      case Op::add:
        return plus(dx, dy);
      case Op::sub:
        return plus(dx, negated(dy));
      case Op::mul:
        return plus(times(dx, y), times(dy, x));
      case Op::div:
        return plus(times(dx, real(Op::div, {one, y})),
                    negated(times(dy, real(Op::div, {result, y}))));
      case Op::mod:
        return plus(dx, negated(times(dy, real(Op::floor_div, {x, y}))));
      case Op::min:
        return order(x, y, dx, dy, times(plus(dx, dy), number(0.5)));
      case Op::max:
        return order(x, y, dy, dx, times(plus(dx, dy), number(0.5)));
      case Op::pow:
        return power(x, y, result, dx, dy);
      case Op::where:
        return select(x, in[1], in[2]);
      case Op::exp:
        return times(dx, result);
      case Op::exp2:
        return times(dx, real(Op::mul, {result, number(std::numbers::ln2)}));
      case Op::log:
        return times(dx, real(Op::div, {one, x}));
      case Op::log2:
        return times(dx, real(Op::div, {number(std::numbers::log2e), x}));
      case Op::sqrt:
        return times(dx, real(Op::div, {number(0.5), result}));
      case Op::tanh:
        return times(dx, real(Op::sub, {one, real(Op::mul, {result, result})}));
      case Op::sigmoid:
        return times(dx, real(Op::mul, {result, real(Op::sub, {one, result})}));
      case Op::sin:
        return times(dx, real(Op::cos, {x}));
      case Op::cos:
        return negated(times(dx, real(Op::sin, {x})));
      default:  // floor and floor_div. No other float operation has a float operand.
        return {};
    }
  }

  const Graph& source_;
  Builder builder_;
  std::vector<NodeId> ids_;  // The builder's number for each of the source's nodes.
};

}  // namespace

TableRow row_at(const Table& table, std::int64_t entry) {
  const int last = table.sizes.size() - 1;
  std::int64_t offset = 0;
  for (int dim = last - 1; dim >= 0; --dim) {
    offset += entry % table.sizes[dim] * table.strides[dim];
    entry /= table.sizes[dim];
  }
  return {table, offset, table.sizes[last]};
}

Derivative differentiate(const Graph& graph, std::span<const std::int32_t> learned) {
  return Differentiator(graph).run(learned);
}

}  // namespace flexattn::expr
