#include "expr/fault.h"

#include <vector>

#include "expr/operations.h"

namespace flexattn::expr {
namespace {

// Most nodes cannot fault, and the builder folds the constant false away wherever it appears.
class FaultBuilder {
 public:
  explicit FaultBuilder(Builder& builder) : builder_(builder), never_(builder.boolean(false)) {}

  NodeId run(NodeId result) {
    for (NodeId id = 0; id <= result; ++id) {
      faults_.push_back(builder_.may_fault(id) ? fault_of(builder_.node(id)) : never_);
    }
    return faults_[result];
  }

 private:
  NodeId both(NodeId x, NodeId y) { return builder_.add(Op::bit_and, Type::boolean, {x, y}); }
  NodeId either(NodeId x, NodeId y) { return builder_.add(Op::bit_or, Type::boolean, {x, y}); }
  NodeId opposite(NodeId x) { return builder_.add(Op::bit_not, Type::boolean, {x}); }

  NodeId fault_of(const Node& node) {
    if (node.op == Op::where) {
      return either(faults_[node.args[0]], selected_fault(node));
    }
    if (node.type == Type::boolean && (node.op == Op::bit_and || node.op == Op::bit_or)) {
      return logical_fault(node);
    }
    NodeId fault = never_;
    for (int i = 0; i < node.arg_count; ++i) {
      fault = either(fault, faults_[node.args[i]]);
      if (node.table >= 0) {
        const std::int64_t size = builder_.captures()[node.table].values().size(i);
        fault = either(fault, out_of_range(node.args[i], size));
      }
    }
    if (const std::optional<Op> test = fault_test(node.op, node.type)) {
      fault =
          either(fault, builder_.add(*test, Type::boolean, {node.args[1], builder_.integer(0)}));
    }
    return fault;
  }

  NodeId out_of_range(NodeId index, std::int64_t size) {
    if (size == 0) {
      return builder_.boolean(true);
    }
    const NodeId below = builder_.add(Op::less, Type::boolean, {index, builder_.integer(-size)});
    return either(below,
                  builder_.add(Op::less_equal, Type::boolean, {builder_.integer(size), index}));
  }

  NodeId selected_fault(const Node& node) {
    const NodeId condition = node.args[0];
    const NodeId if_true = faults_[node.args[1]];
    const NodeId if_false = faults_[node.args[2]];
    if (if_true == if_false) {
      return if_true;
    }
    if (if_false == never_) {
      return both(condition, if_true);
    }
    if (if_true == never_) {
      return both(opposite(condition), if_false);
    }
    return builder_.add(Op::where, Type::boolean, {condition, if_true, if_false});
  }

  // A side's fault counts unless the other side is sound and decides the result.
  NodeId logical_fault(const Node& node) {
    const auto undecided = [&](NodeId side) {
      return node.op == Op::bit_and ? side : opposite(side);
    };
    const NodeId x = node.args[0];
    const NodeId y = node.args[1];
    const NodeId from_x = both(faults_[x], either(faults_[y], undecided(y)));
    return either(from_x, both(faults_[y], undecided(x)));
  }

  Builder& builder_;
  NodeId never_;
  std::vector<NodeId> faults_;
};

}  // namespace

NodeId add_fault(Builder& builder, NodeId result) { return FaultBuilder(builder).run(result); }

}  // namespace flexattn::expr
