#include "expr/narrow.h"

#include <algorithm>
#include <cmath>

#include "core/scalar.h"
#include "expr/operations.h"
#include "expr/scalar_ops.h"

namespace flexattn::expr {
namespace {

constexpr double kLargestTameConstant = 0x1p40;
constexpr double kLargestTameExponent = 4;

// What is known of a float64 node.
struct Facts {
  // It is a float32 value.
  bool fits = false;
  // Its size is ordinary, so that a product with it leaves float32's range only if the other
  // factor nearly does. A table may hold 1e-60, say to be divided by another such.
  bool tame = false;
  // It is in proportion to the score, whose own error is at least that of rounding it. So is the
  // error of rounding a number that cancels it.
  bool noisy = false;
};

// A sum as `noisy op rest`, of a float32 and a float64 that does not depend on the score.
struct Split {
  NodeId noisy = -1;
  Op op = Op::add;
  NodeId rest = -1;
};

class Narrower {
 public:
  explicit Narrower(const Builder& source)
      : source_(source),
        nodes_(source.nodes()),
        facts_(nodes_.size()),
        splits_(nodes_.size()),
        same_(nodes_.size()),
        narrow_(nodes_.size()) {}

  // Returns whether anything changed.
  bool run(const std::vector<bool>& feeds_step) {
    bool changed = false;
    for (NodeId id = 0; id < std::ssize(nodes_); ++id) {
      const Node& node = nodes_[id];
      same_[id] = builder_.copy(node, source_.captures(), same_);
      if (node.type == Type::float64) {
        facts_[id] = facts_of(node);
        narrow_[id] = narrowed(id);
      } else if (node.op == Op::cast && node.type == Type::float32 && !feeds_step[id] &&
                 nodes_[node.args[0]].type == Type::float64) {
        changed = changed || same_[id] != narrow_[node.args[0]];
        same_[id] = narrow_[node.args[0]];
      }
    }
    return changed;
  }

  Builder finish(NodeId& root) {
    root = same_[root];
    builder_.keep_only({&root, 1});
    return std::move(builder_);
  }

 private:
  bool uses_score(NodeId id) const { return (nodes_[id].uses & kUsesScore) != 0; }

  // How many of the node's float operands have the property.
  int count(const Node& node, bool Facts::* property) const {
    return static_cast<int>(std::ranges::count_if(node.operands(), [&](NodeId arg) {
      return nodes_[arg].type == Type::float64 && facts_[arg].*property;
    }));
  }
  bool all(const Node& node, bool Facts::* property) const {
    return count(node, property) == node.arg_count - (node.op == Op::where ? 1 : 0);
  }

  bool is_small_power(const Node& node) const {
    const Node& exponent = nodes_[node.args[1]];
    return node.op == Op::pow && exponent.op == Op::constant && facts_[node.args[0]].tame &&
           std::abs(exponent.constant.f) <= kLargestTameExponent;
  }

  Facts facts_of(const Node& node) const {
    if (node.op == Op::constant) {
      const double size = std::abs(node.constant.f);
      return {.fits = round_to_float32(size) == size,
              .tame = !std::isnormal(size) ||
                      (size <= kLargestTameConstant && size >= 1 / kLargestTameConstant)};
    }
    if (node.op == Op::cast) {
      const Type from = nodes_[node.args[0]].type;
      return {from != Type::int64, true, from == Type::float32 && uses_score(node.args[0])};
    }
    if (!is_operation(node.op) || node.op == Op::dot) {
      return {};
    }
    const bool tame = all(node, &Facts::tame);
    const bool noisy = count(node, &Facts::noisy) > 0;
    switch (operation(node.op).shape) {
      case Shape::copy:
      case Shape::choice:
        return {all(node, &Facts::fits), tame, all(node, &Facts::noisy)};
      case Shape::sum:
        return {.tame = tame || noisy};
      case Shape::step:
        return {.tame = tame};
      case Shape::product:
      case Shape::root:
        return {.tame = tame, .noisy = noisy};
      case Shape::saturating:
        return {.tame = true, .noisy = noisy};
      case Shape::periodic:
      case Shape::logarithmic:
        return {.tame = true};
      default:
        return {.tame = is_small_power(node)};
    }
  }

  // Whether the operation on rounded operands is nearly the rounded result.
  bool tolerates_rounding(NodeId id) const {
    const Node& node = nodes_[id];
    switch (operation(node.op).shape) {
      case Shape::step:
        return false;
      case Shape::copy:
      case Shape::saturating:
      case Shape::exponential:
        return true;
      case Shape::choice:
        // Rounding can make a tie, which would share the gradient.
        return uses_score(id) || all(node, &Facts::fits);
      case Shape::sum:
        return count(node, &Facts::noisy) > 0 || all(node, &Facts::fits);
      case Shape::product:
      case Shape::root:
        return count(node, &Facts::tame) > 0;
      case Shape::logarithmic:
        return nodes_[node.args[0]].op == Op::cast;
      default:
        return all(node, &Facts::fits) || is_small_power(node);
    }
  }

  // (score + x) - y is score + (x - y), which keeps float64 off the score's path.
  Split split_of(const Node& node) {
    if (node.op != Op::add && node.op != Op::sub) {
      return {};
    }
    const bool swapped = node.op == Op::add && !uses_score(node.args[0]);
    const NodeId x = node.args[swapped ? 1 : 0];
    const NodeId y = node.args[swapped ? 0 : 1];
    if (uses_score(y)) {
      return {};
    }
    if (facts_[x].noisy) {
      return {narrow_[x], node.op, same_[y]};
    }
    Split split = splits_[x];
    if (split.noisy >= 0) {
      const Op op = split.op == node.op ? Op::add : Op::sub;
      split.rest = builder_.add(op, Type::float64, {split.rest, same_[y]});
    }
    return split;
  }

  NodeId rounded(NodeId wide) {
    const Node node = builder_.node(wide);
    return node.op == Op::constant
               ? builder_.constant(Type::float32,
                                   float_constant(Type::float32, within_float32(node.constant.f)))
               : builder_.add(Op::cast, Type::float32, {wide});
  }

  NodeId narrowed(NodeId id) {
    const Node& node = nodes_[id];
    if (!is_operation(node.op) || node.op == Op::cast) {
      return rounded(same_[id]);
    }
    const Split split = splits_[id] = split_of(node);
    if (tolerates_rounding(id)) {
      std::array<NodeId, 3> args{};
      std::ranges::transform(node.operands(), args.begin(), [&](NodeId arg) {
        return nodes_[arg].type == Type::float64 ? narrow_[arg] : same_[arg];
      });
      return builder_.add(node.op, Type::float32, std::span(args).first(node.arg_count));
    }
    return split.noisy >= 0
               ? builder_.add(split.op, Type::float32, {split.noisy, rounded(split.rest)})
               : rounded(same_[id]);
  }

  const Builder& source_;
  const std::vector<Node>& nodes_;
  Builder builder_;
  // By the source's nodes. All but `same_` are for those of type float64.
  std::vector<Facts> facts_;
  std::vector<Split> splits_;
  std::vector<NodeId> same_;    // The new node of the same type.
  std::vector<NodeId> narrow_;  // The new node that gives it as a float32.
};

}  // namespace

bool narrow(Builder& builder, NodeId& root, const std::vector<bool>& feeds_step) {
  if (std::ranges::count(builder.nodes(), Type::float64, &Node::type) == 0) {
    return false;
  }
  Narrower narrower(builder);
  if (!narrower.run(feeds_step)) {
    return false;
  }
  builder = narrower.finish(root);
  return true;
}

}  // namespace flexattn::expr
