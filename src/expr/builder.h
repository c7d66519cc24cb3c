#pragma once

// Makes the nodes of a graph, each at most once.

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "expr/graph.h"

namespace flexattn::expr {

class Builder {
 public:
  // A node with the value and the faults of `op` on `args`, which have the types that it needs.
  // It may be a simpler node, or one that exists.
  NodeId add(Op op, Type type, std::span<const NodeId> args);
  NodeId add(Op op, Type type, std::initializer_list<NodeId> args) {
    return add(op, type, std::span(args));
  }
  // `op` is read or row.
  NodeId read(Op op, Type type, const Captured& table, std::span<const NodeId> indices);
  // A node of another graph, which has these `captures`, and whose operands are `ids` here.
  NodeId copy(const Node& node, std::span<const Captured> captures, std::span<const NodeId> ids);
  NodeId constant(Type type, Value value);
  NodeId integer(std::int64_t value) { return constant(Type::int64, {.i = value}); }
  NodeId boolean(bool value) { return constant(Type::boolean, {.i = value ? 1 : 0}); }

  // A copy, since adding nodes moves them.
  Node node(NodeId id) const { return nodes_[id]; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Captured>& captures() const { return captures_; }
  // If not, an expression that drops this node loses no fault.
  bool may_fault(NodeId id) const { return may_fault_[id]; }

  // Drops what `roots` do not need and renumbers the rest, `roots` included. The new order depends
  // only on the expressions: the first root's nodes come first, depth first.
  void keep_only(std::span<NodeId> roots);

 private:
  using Key =
      std::tuple<Op, Type, std::int32_t, std::array<NodeId, kMaxRank>, std::int64_t, std::uint64_t>;
  static Key key_of(const Node& node);

  NodeId intern(Node node);
  std::int32_t table_index(const Captured& table);

  std::vector<Node> nodes_;
  std::vector<bool> may_fault_;
  std::vector<Captured> captures_;
  std::map<Key, NodeId> index_;
};

}  // namespace flexattn::expr
