#include "cpu/mods/program.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/engines/tiles.h"
#include "expr/operations.h"

namespace flexattn::cpu {
namespace {

using expr::Node;
using expr::NodeId;
using expr::Op;
using expr::Type;

// Slots have room for 64-bit values. The odd cache lines keep them from sharing cache sets.
constexpr std::int32_t kUniformBytes = kMostLanes * 8;
constexpr std::int32_t kStripBytes = (kTileKeys + kMostPanelRows + kMostLanes) * 8;
constexpr std::int32_t kChunkBytes = kChunkValues * 8 + 5 * 64;

Step constant_step(NodeId id, Type type, expr::Value value) {
  const auto integer = static_cast<std::int32_t>(type == Type::boolean ? -value.i : value.i);
  return {.kind = Step::Kind::constant,
          .node = id,
          .narrow = type == Type::float32 ? std::bit_cast<std::int32_t>(static_cast<float>(value.f))
                                          : integer,
          .wide = type == Type::float64 ? std::bit_cast<std::int64_t>(value.f) : value.i};
}

}  // namespace

void ModProgram::compile(const expr::Graph& graph, std::span<const expr::Table> tables, NodeId root,
                         Layout layout, const ModLoops& loops) {
  graph_ = &graph;
  loops_ = &loops;
  layout_ = layout;
  clear();
  info_.assign(graph.nodes.size(), {});
  if (layout != Layout::scattered) {
    find_shifts(tables);
  }
  find_phases(layout);
  mark_needed(root);
  for (NodeId id = 0; id <= root; ++id) {
    for (const bool diagonal : {true, false}) {
      if (info_[id].needed[diagonal]) {
        emit(id, diagonal ? Phase::diagonal : info_[id].phase);
        info_[id].step[diagonal] = static_cast<std::int32_t>(steps_.size()) - 1;
      }
    }
  }
  if (graph.nodes[root].type == Type::float32) {
    // Only a plain loop is sure to write nothing but its own rows.
    if (steps_.back().phase != Phase::element || steps_.back().loop == nullptr) {
      add({.kind = Step::Kind::fused,
           .phase = Phase::element,
           .inputs = 1,
           .node = root,
           .loop = loops.fused(Fused::copy),
           .in = {info_[root].step[0]}});
    }
    steps_.back().into_tile = true;
  }
  drop_unused_steps();
  choose_bits();
  place_values();
  adds_bias_ = ends_in_bias();
}

bool ModProgram::ends_in_bias() const {
  const Step& last = steps_.back();
  const auto input = [&](int i) -> const Step& { return steps_[last.in[i]]; };
  return last.loop == loops_->fused(Fused::mul_add) && input(0).kind == Step::Kind::raw_score &&
         input(1).kind == Step::Kind::scale &&
         (input(2).phase == Phase::diagonal || input(2).phase == Phase::query);
}

void ModProgram::find_shifts(std::span<const expr::Table> tables) {
  // Sums shift evenly even when they wrap, but an order holds only between values that cannot.
  const Span any{-4 * kMaxPosition, 4 * kMaxPosition};
  ranges_.resize(graph_->nodes.size());
  expr::analyze(*graph_, tables, {any, any, any, any}, 0, ranges_);
  const auto cannot_wrap = [&](NodeId id) {
    return ranges_[id].min > -(std::int64_t{1} << 62) && ranges_[id].max < std::int64_t{1} << 62;
  };

  for (std::size_t id = 0; id < info_.size(); ++id) {
    const Node& node = graph_->nodes[id];
    NodeInfo& info = info_[id];
    info.shifts_evenly =
        node.op != Op::score && std::ranges::all_of(node.operands(), [&](NodeId operand) {
          return info_[operand].shifts_evenly;
        });
    if (node.op == Op::q || node.op == Op::kv) {
      info.shift = 1;
    }
    if (!info.shifts_evenly || std::ranges::all_of(node.operands(), [&](NodeId operand) {
          return info_[operand].shift == 0;
        })) {
      continue;
    }
    const NodeId x = node.args[0];
    const NodeId y = node.args[node.arg_count - 1];
    const std::uint64_t a = info_[x].shift;
    const std::uint64_t b = info_[y].shift;
    const Node& factor = graph_->nodes[a == 0 ? x : y];
    switch (node.op) {
      case Op::neg:
        info.shift = -a;
        break;
      case Op::add:
        info.shift = a + b;
        break;
      case Op::sub:
        info.shift = a - b;
        break;
      case Op::mul:
        info.shifts_evenly = factor.op == Op::constant;
        info.shift = (a + b) * static_cast<std::uint64_t>(factor.constant.i);
        break;
      case Op::min:
      case Op::max:
        info.shift = a;
        [[fallthrough]];
      case Op::less:
      case Op::less_equal:
      case Op::equal:
      case Op::not_equal:
        info.shifts_evenly = a == b && cannot_wrap(x) && cannot_wrap(y);
        break;
      default:
        info.shifts_evenly = false;
    }
  }
}

void ModProgram::find_phases(Layout layout) {
  constexpr int kDearCost = 6;
  const bool consecutive = layout == Layout::consecutive;
  const int per_query = consecutive ? expr::kUsesQ : expr::kUsesQ | expr::kUsesH | expr::kUsesB;
  for (std::size_t id = 0; id < info_.size(); ++id) {
    const Node& node = graph_->nodes[id];
    NodeInfo& info = info_[id];
    const bool query = (node.uses & per_query) != 0;
    const bool key = (node.uses & expr::kUsesKv) != 0;
    if ((node.uses & expr::kUsesScore) != 0) {
      info.phase = Phase::element;
    } else if (query && key) {
      const bool diagonal = info.shifts_evenly && info.shift == 0;
      info.phase = diagonal && consecutive ? Phase::diagonal : Phase::element;
      info.cost =
          !expr::is_operation(node.op) || expr::operation(node.op).approximated() ? kDearCost : 1;
      for (const NodeId operand : node.operands()) {
        info.cost = std::min(info.cost + info_[operand].cost, kDearCost);
      }
      info.spreads = diagonal && layout == Layout::few && info.cost == kDearCost &&
                     (node.uses & (expr::kUsesB | expr::kUsesH)) == 0 && node.type != Type::row;
    } else if (query || key) {
      info.phase = query ? Phase::query : Phase::key;
    }
  }
}

// A diagonal step needs its operands along the diagonal too, which for most is a second copy.
bool ModProgram::along_diagonal(NodeId operand, Phase user) const {
  const Phase own = info_[operand].phase;
  return user == Phase::diagonal && own != Phase::uniform && own != Phase::diagonal;
}

void ModProgram::mark_needed(NodeId root) {
  info_[root].needed[0] = true;
  for (NodeId id = root; id >= 0; --id) {
    for (const bool diagonal : {false, true}) {
      if (!info_[id].needed[diagonal]) {
        continue;
      }
      if (!diagonal && info_[id].spreads) {
        info_[id].needed[1] = true;
        continue;
      }
      for (const NodeId operand : graph_->nodes[id].operands()) {
        const Phase phase = diagonal ? Phase::diagonal : info_[id].phase;
        info_[operand].needed[along_diagonal(operand, phase)] = true;
        ++info_[operand].users;
        info_[operand].user = id;
      }
    }
  }
}

std::int32_t ModProgram::add(const Step& step) {
  steps_.push_back(step);
  return static_cast<std::int32_t>(steps_.size()) - 1;
}

void ModProgram::emit(NodeId id, Phase phase) {
  const Node& node = graph_->nodes[id];
  if (node.op == Op::constant) {
    add(constant_step(id, node.type, node.constant));
    return;
  }
  if (phase == Phase::element && info_[id].spreads) {
    add({.kind = Step::Kind::spread,
         .phase = phase,
         .inputs = 1,
         .node = id,
         .in = {info_[id].step[1]}});
    return;
  }
  Step step{.phase = phase, .inputs = node.arg_count, .node = id};
  if (node.op == Op::score) {
    step.kind = Step::Kind::fused;
    step.inputs = 2;
    step.in = {add({.kind = Step::Kind::raw_score, .phase = Phase::element, .node = id}),
               add({.kind = Step::Kind::scale, .node = id})};
    step.loop = loops_->find(Op::mul, Type::float32, Type::float32);
  } else if (node.arg_count > 0) {
    for (int i = 0; i < node.arg_count; ++i) {
      step.in[i] = info_[node.args[i]].step[along_diagonal(node.args[i], phase)];
    }
    choose_loop(step);
    if (node.type == Type::float32 && !node.exact) {
      simplify_division(step);
      fuse(step);
    }
  }
  add(step);
}

void ModProgram::choose_loop(Step& step) const {
  const Node& node = graph_->nodes[step.node];
  const Type from = graph_->nodes[node.args[0]].type;
  if (from == Type::float64 && node.type == Type::float32 && !node.exact) {
    step.loop = loops_->fused(Fused::narrow);
    return;
  }
  if (!expr::is_operation(node.op)) {
    return;
  }
  step.loop = loops_->find(node.op, from, node.type);
  if (node.exact && expr::operation(node.op).approximated()) {
    step.leeway = step.loop != nullptr ? leeway_of(step.node) : Leeway();
    if (step.leeway.relative == 0) {
      step.loop = node.type == Type::float32 ? loops_->exact(node.op) : nullptr;
    }
  }
}

// Follows an exact function's value through arithmetic with constants, and then through choices,
// to the one step that uses it.
Leeway ModProgram::leeway_of(NodeId id) const {
  const Node& function = graph_->nodes[id];
  // Several times the error of the loops, and of the roundings that follow.
  const double error = function.type == Type::float32 ? 0x1p-17 : 0x1p-36;
  constexpr int kMostSteps = 8;
  const auto is_modest = [](double x) { return std::abs(x) >= 0x1p-24 && std::abs(x) <= 0x1p24; };
  Leeway leeway;
  double added = expr::operation(function.op).shape == expr::Shape::periodic ? 1 : 0x1p-60;
  bool chose = false;
  for (int steps = 0; steps < kMostSteps && info_[id].users == 1 && function.op != Op::tan;
       ++steps) {
    const Node& user = graph_->nodes[info_[id].user];
    const bool first = user.args[0] == id;
    const Node& other = graph_->nodes[user.args[first ? user.arg_count - 1 : 0]];
    const double by = other.constant.f;
    const bool plain = !chose && other.op == Op::constant && (is_modest(by) || by == 0);
    leeway.only_sign = plain && is_comparison(user.op);
    if (plain && (user.op == Op::add || user.op == Op::sub || leeway.only_sign)) {
      const double sign = user.op == Op::sub && !first ? -1 : 1;
      leeway.factor *= sign;
      leeway.offset = sign * (leeway.offset + (user.op == Op::add ? by : -by));
      added += std::abs(by);
    } else if (plain && (user.op == Op::mul || (user.op == Op::div && first))) {
      const double factor = user.op == Op::mul ? by : 1 / by;
      leeway.factor *= factor;
      leeway.offset *= factor;
      added *= std::abs(factor);
    } else if (user.op == Op::min || user.op == Op::max || user.op == Op::abs ||
               user.op == Op::neg || user.op == Op::where) {
      chose = true;
    } else if (user.op != Op::floor && user.type != Type::int64) {
      break;
    }
    if (!is_modest(leeway.factor)) {
      break;
    }
    if (leeway.only_sign || user.op == Op::floor || user.type == Type::int64) {
      leeway.relative = error * std::abs(leeway.factor);
      leeway.absolute = error * added;
      return leeway;
    }
    id = info_[id].user;
  }
  return {};
}

// Dividing by a constant becomes multiplying, which is several times as fast.
void ModProgram::simplify_division(Step& step) {
  const Node& node = graph_->nodes[step.node];
  if (node.op != Op::div || graph_->nodes[node.args[1]].op != Op::constant) {
    return;
  }
  const double reciprocal = 1 / graph_->nodes[node.args[1]].constant.f;
  if (std::isnormal(static_cast<float>(reciprocal))) {
    step.kind = Step::Kind::fused;
    step.in[1] = add(constant_step(node.args[1], Type::float32, {.f = reciprocal}));
    step.loop = loops_->find(Op::mul, Type::float32, Type::float32);
  }
}

// A product that only a sum or difference uses joins it, which saves a pass over the tile.
void ModProgram::fuse(Step& step) {
  const Node& node = graph_->nodes[step.node];
  if ((node.op != Op::add && node.op != Op::sub) || step.phase != Phase::element) {
    return;
  }
  for (const int side : {0, 1}) {
    const Step& product = steps_[step.in[side]];
    if (product.phase == Phase::element && info_[node.args[side]].users == 1 &&
        product.loop == loops_->find(Op::mul, Type::float32, Type::float32)) {
      const Fused difference = side == 0 ? Fused::mul_sub : Fused::sub_mul;
      step.kind = Step::Kind::fused;
      step.loop = loops_->fused(node.op == Op::add ? Fused::mul_add : difference);
      step.in = {product.in[0], product.in[1], step.in[1 - side]};
      step.inputs = 3;
      return;
    }
  }
}

void ModProgram::drop_unused_steps() {
  marks_.assign(steps_.size(), 0);
  marks_.back() = 1;
  for (std::size_t index = steps_.size(); index-- > 0;) {
    for (int i = 0; i < steps_[index].inputs && marks_[index] != 0; ++i) {
      marks_[steps_[index].in[i]] = 1;
    }
  }
  std::int32_t kept = 0;
  for (std::size_t index = 0; index < steps_.size(); ++index) {
    if (marks_[index] != 0) {
      Step step = steps_[index];
      for (int i = 0; i < step.inputs; ++i) {
        step.in[i] = marks_[step.in[i]];
      }
      marks_[index] = kept;
      steps_[kept++] = step;
    }
  }
  steps_.resize(kept);
}

void ModProgram::choose_bits() {
  std::vector<std::int32_t>& needs_lanes = marks_;
  needs_lanes.assign(steps_.size(), 0);
  for (std::size_t index = steps_.size(); index-- > 0;) {
    Step& step = steps_[index];
    const Node& node = graph_->nodes[step.node];
    step.as_bits = step.kind == Step::Kind::node && step.phase == Phase::element &&
                   node.type == Type::boolean && needs_lanes[index] == 0 &&
                   (is_logic(node.op) || is_comparison(node.op));
    for (int i = 0; i < step.inputs && !(step.as_bits && is_logic(node.op)); ++i) {
      needs_lanes[step.in[i]] = 1;
    }
  }
}

// Per-element values take turns in a few slots. A result never shares one with its operands,
// whose width may differ.
void ModProgram::place_values() {
  std::vector<std::int32_t>& last_user = marks_;
  last_user.assign(steps_.size(), -1);
  const auto count = static_cast<std::int32_t>(steps_.size());
  for (std::int32_t index = 0; index < count; ++index) {
    for (int i = 0; i < steps_[index].inputs; ++i) {
      last_user[steps_[index].in[i]] = index;
    }
  }
  const auto take = [&](std::int32_t bytes) {
    scratch_bytes_ += bytes;
    return static_cast<std::int32_t>(scratch_bytes_ - bytes);
  };
  free_slots_.clear();
  for (std::int32_t index = 0; index < count; ++index) {
    Step& step = steps_[index];
    if (step.phase != Phase::element) {
      step.offset = take(step.phase == Phase::uniform ? kUniformBytes : kStripBytes);
      continue;
    }
    if (step.kind != Step::Kind::raw_score && !step.into_tile) {
      if (free_slots_.empty()) {
        free_slots_.push_back(take(kChunkBytes));
      }
      step.offset = free_slots_.back();
      free_slots_.pop_back();
    }
    for (int i = 0; i < step.inputs; ++i) {
      const Step& input = steps_[step.in[i]];
      if (last_user[step.in[i]] == index && input.phase == Phase::element &&
          input.kind != Step::Kind::raw_score) {
        last_user[step.in[i]] = -1;
        free_slots_.push_back(input.offset);
      }
    }
  }
}

}  // namespace flexattn::cpu
