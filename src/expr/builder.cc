#include "expr/builder.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/check.h"
#include "expr/operations.h"
#include "expr/scalar_ops.h"
#include "expr/simplify.h"

namespace flexattn::expr {
namespace {

// Simplification leaves unused nodes behind, so a builder may hold more than a graph.
constexpr int kMaxWorkingNodes = 8 * kMaxNodes;

[[noreturn]] void fail_too_large() {
  fail(ErrorCode::limit_exceeded, "the mod has more than ", kMaxNodes,
       " operations, counting the range checks of its table reads");
}

bool commutes(const Node& node) {
  switch (node.op) {
    case Op::add:
    case Op::mul:
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor:
    case Op::equal:
    case Op::not_equal:
      return true;
    case Op::min:
    case Op::max:
      // Of two zeros with different signs, the float forms return the first.
      return node.type == Type::int64;
    default:
      return false;
  }
}

std::uint8_t leaf_bit(Op op) {
  switch (op) {
    case Op::score:
      return kUsesScore;
    case Op::b:
      return kUsesB;
    case Op::h:
      return kUsesH;
    case Op::q:
      return kUsesQ;
    case Op::kv:
      return kUsesKv;
    default:
      return 0;
  }
}

Node make_node(Op op, Type type, std::span<const NodeId> args) {
  Node node;
  node.op = op;
  node.type = type;
  node.arg_count = static_cast<std::uint8_t>(args.size());
  std::ranges::copy(args, node.args.begin());
  return node;
}

}  // namespace

NodeId Builder::add(Op op, Type type, std::span<const NodeId> args) {
  Node node = make_node(op, type, args);
  if (args.empty()) {
    return intern(node);
  }
  // With constants on the right, rules and backends have one form to match.
  if (commutes(node) && nodes_[args[0]].op == Op::constant) {
    std::swap(node.args[0], node.args[1]);
  }
  const std::optional<NodeId> simpler = simplify(*this, node);
  return simpler ? *simpler : intern(node);
}

NodeId Builder::read(Op op, Type type, const Captured& table, std::span<const NodeId> indices) {
  Node node = make_node(op, type, indices);
  node.table = table_index(table);
  return intern(node);
}

NodeId Builder::copy(const Node& node, std::span<const Captured> captures,
                     std::span<const NodeId> ids) {
  if (node.op == Op::constant) {
    return constant(node.type, node.constant);
  }
  std::array<NodeId, kMaxRank> args{};
  std::ranges::transform(node.operands(), args.begin(), [&](NodeId arg) { return ids[arg]; });
  const std::span<const NodeId> operands(args.data(), node.arg_count);
  return node.table >= 0 ? read(node.op, node.type, captures[node.table], operands)
                         : add(node.op, node.type, operands);
}

NodeId Builder::constant(Type type, Value value) {
  Node node = make_node(Op::constant, type, {});
  node.constant = value;
  return intern(node);
}

void Builder::keep_only(std::span<NodeId> roots) {
  Builder kept;
  std::vector<NodeId> new_ids(nodes_.size(), -1);
  for (NodeId& root : roots) {
    std::vector<NodeId> path = {root};
    while (!path.empty()) {
      Node node = nodes_[path.back()];
      const auto args = node.operands();
      const auto next = std::ranges::find_if(args, [&](NodeId arg) { return new_ids[arg] < 0; });
      if (next != args.end()) {
        path.push_back(*next);
        continue;
      }
      for (int i = 0; i < node.arg_count; ++i) {
        node.args[i] = new_ids[node.args[i]];
      }
      if (node.table >= 0) {
        node.table = kept.table_index(captures_[node.table]);
      }
      new_ids[path.back()] = kept.intern(node);
      path.pop_back();
    }
    root = new_ids[root];
  }
  if (std::ssize(kept.nodes_) > kMaxNodes) {
    fail_too_large();
  }
  *this = std::move(kept);
}

Builder::Key Builder::key_of(const Node& node) {
  std::array<NodeId, kMaxRank> args = node.args;
  if (commutes(node) && args[1] < args[0]) {
    std::swap(args[0], args[1]);
  }
  return {node.op, node.type,       node.table,
          args,    node.constant.i, std::bit_cast<std::uint64_t>(node.constant.f)};
}

NodeId Builder::intern(Node node) {
  const auto [entry, is_new] = index_.try_emplace(key_of(node), static_cast<NodeId>(nodes_.size()));
  if (!is_new) {
    return entry->second;
  }
  if (std::ssize(nodes_) >= kMaxWorkingNodes) {
    fail_too_large();
  }
  bool may_fault = node.table >= 0 && node.arg_count > 0;
  if (fault_test(node.op, node.type)) {
    const Node& y = nodes_[node.args[1]];
    may_fault = y.op != Op::constant || faults(node.op, node.type, y.constant.i);
  }
  node.uses = leaf_bit(node.op);
  for (const NodeId arg : node.operands()) {
    node.uses |= nodes_[arg].uses;
    may_fault = may_fault || may_fault_[arg];
  }
  nodes_.push_back(node);
  may_fault_.push_back(may_fault);
  return entry->second;
}

std::int32_t Builder::table_index(const Captured& table) {
  const auto index = std::ranges::find(captures_, table) - captures_.begin();
  if (index == std::ssize(captures_)) {
    captures_.push_back(table);
  }
  return static_cast<std::int32_t>(index);
}

}  // namespace flexattn::expr
