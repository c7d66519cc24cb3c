#include "expr/differentiate.h"

#include <algorithm>
#include <optional>

#include "expr/builder.h"
#include "expr/operations.h"

namespace flexattn::expr {
namespace {

// Works forwards from each varied node, so a `where` stays a selection. Working backwards would
// multiply the unselected side's derivative by zero, and turn its infinities into NaN.
class Differentiator {
 public:
  explicit Differentiator(const Graph& graph) : source_(graph) {
    for (const Node& node : graph.nodes) {
      ids_.push_back(builder_.copy(node, graph.captures, ids_));
    }
  }

  Derivative run(std::span<const std::int32_t> learned) {
    const auto wanted = [&](const Node& node) {
      return std::ranges::count(learned, node.table) > 0 &&
             source_.captures[node.table].values().numel() > 0;
    };
    Derivative result;
    result.slope = builder_.constant(Type::float32, {});
    for (NodeId id = 0; id <= source_.result; ++id) {
      const Node& node = source_.nodes[id];
      const auto side = [&](int i) -> const Node& { return source_.nodes[node.args[i]]; };
      const bool read = node.op == Op::read && wanted(node);
      const bool dot = node.op == Op::dot && (wanted(side(0)) || wanted(side(1)));
      const auto factor = node.op == Op::score || read || dot ? vary(id) : std::nullopt;
      if (!factor) {
        continue;
      }
      if (node.op == Op::score) {
        result.slope = factor->id;
      } else if (read) {
        result.terms.push_back({node.table, entry(node), factor->id});
      }
      for (int i = 0; dot && i < 2; ++i) {
        if (wanted(side(i)) && source_.captures[side(1 - i).table].values().numel() > 0) {
          result.terms.push_back(
              {side(i).table, entry(side(i)), factor->id, side(1 - i).table, entry(side(1 - i))});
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
  NodeId integer(Op op, std::initializer_list<NodeId> args) {
    return builder_.add(op, Type::int64, args);
  }
  NodeId test(Op op, NodeId x, NodeId y) { return builder_.add(op, Type::boolean, {x, y}); }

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

  Real real(NodeId id) { return {&builder_, ids_[id]}; }

  // The derivative of the result by a node, unless it is zero everywhere.
  std::optional<Real> vary(NodeId varied) {
    std::vector<Tangent> tangents(source_.result + 1);
    tangents[varied] = {real(varied).number(1)};
    for (NodeId id = varied + 1; id <= source_.result; ++id) {
      const Node& node = source_.nodes[id];
      const auto varies = [&](NodeId arg) { return tangents[arg].value.has_value(); };
      if (!is_floating(node.type) || std::ranges::none_of(node.operands(), varies)) {
        continue;
      }
      const auto tangent = [&](int i) {
        return i < node.arg_count ? tangents[node.args[i]] : Tangent{};
      };
      tangents[id] = operation(node.op).derivative(
          {real(node.args[0]), real(node.args[1]), real(id), tangent(0), tangent(1), tangent(2)});
    }
    return tangents[source_.result].value;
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
