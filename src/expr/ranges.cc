#include "expr/ranges.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "expr/labels.h"
#include "expr/operations.h"
#include "expr/ranges_float.h"
#include "expr/ranges_int.h"
#include "expr/scalar_ops.h"
#include "expr/table_summary.h"

namespace flexattn::expr {
namespace {

using intervals::Interval;

Interval interval_of(const Range& range) { return {range.min, range.max}; }
Interval interval_of(Span span) { return {span.begin, span.end - 1}; }
Range range_of(Interval interval) { return {interval.min, interval.max}; }

Range range_of_float(double value) {
  return std::isnan(value) ? kAnyFloat : Range{.low = value, .high = value};
}

template <class T>
constexpr Range range_of_type() {
  return {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
}

Range range_of_dtype(DType dtype) {
  switch (dtype) {
    case DType::i8:
      return range_of_type<std::int8_t>();
    case DType::u8:
      return range_of_type<std::uint8_t>();
    case DType::i16:
      return range_of_type<std::int16_t>();
    case DType::u16:
      return range_of_type<std::uint16_t>();
    case DType::i32:
      return range_of_type<std::int32_t>();
    case DType::u32:
      return range_of_type<std::uint32_t>();
    default:
      return range_of_type<std::int64_t>();
  }
}

// The elements that the indices reach in a dimension of `size` > 0.
Span reach(const Range& index, std::int64_t size) {
  if (index.min < 0 && index.max >= 0) {
    return {0, size};
  }
  return {clamp_index(index.min, size), clamp_index(index.max, size) + 1};
}

Range bound_read(const Node& node, const Table& table, std::int64_t scan_limit,
                 std::span<const Range> ranges) {
  if (!table.has_elements()) {
    return {};
  }
  std::array<Span, kMaxRank> box;
  for (int dim = 0; dim < node.arg_count; ++dim) {
    box[dim] = reach(ranges[node.args[dim]], table.sizes[dim]);
  }
  const std::optional<Extent> extent = extent_of(table, box, scan_limit);
  if (!is_floating(node.type)) {
    if (extent.has_value()) {
      return {extent->min, extent->max};
    }
    return node.type == Type::boolean ? Range{0, 1} : range_of_dtype(table.dtype);
  }
  if (!extent.has_value()) {
    return kAnyFloat;
  }
  const double low = rounded_to(node.type, float_of_key(extent->min));
  const double high = rounded_to(node.type, float_of_key(extent->max));
  return {.low = std::isnan(low) ? kAnyFloat.low : low,
          .high = std::isnan(high) ? kAnyFloat.high : high,
          .maybe_nan = std::isnan(high)};
}

// Bounds the row's offset.
Range bound_table_row(const Node& node, const Table& table, std::span<const Range> ranges) {
  Range offset;
  for (int dim = 0; dim < node.arg_count && table.has_elements(); ++dim) {
    const Span span = reach(ranges[node.args[dim]], table.sizes[dim]);
    const std::int64_t first = span.begin * table.strides[dim];
    const std::int64_t last = (span.end - 1) * table.strides[dim];
    offset.min += std::min(first, last);
    offset.max += std::max(first, last);
  }
  return offset;
}

// A side of an undecided `where`, which its condition may compare, as in where(x < 8, x, ...).
Interval bound_side(const Node& condition, bool holds, NodeId side, std::span<const Range> ranges) {
  Interval own = interval_of(ranges[side]);
  if (condition.op != Op::less && condition.op != Op::less_equal) {
    return own;
  }
  const NodeId lesser = condition.args[holds ? 0 : 1];
  const NodeId greater = condition.args[holds ? 1 : 0];
  const int gap = (condition.op == Op::less) == holds ? 1 : 0;
  if (side == lesser && own.min < ranges[greater].max) {
    own.max = std::min(own.max, ranges[greater].max - gap);
  } else if (side == greater && own.max > ranges[lesser].min) {
    own.min = std::max(own.min, ranges[lesser].min + gap);
  }
  return own;
}

// For an operation on booleans or integers.
Interval bound_integer(const Graph& graph, const Node& node, std::span<const Range> ranges) {
  Interval x = interval_of(ranges[node.args[0]]);
  Interval y = node.arg_count > 1 ? interval_of(ranges[node.args[1]]) : x;
  if (node.op == Op::cast) {
    return x;
  }
  if (node.op == Op::where) {
    const Node& condition = graph.nodes[node.args[0]];
    return x.single() ? interval_of(ranges[node.args[x.min != 0 ? 1 : 2]])
                      : intervals::hull(bound_side(condition, true, node.args[1], ranges),
                                        bound_side(condition, false, node.args[2], ranges));
  }
  if (node.op == Op::mul && node.args[0] == node.args[1]) {
    x = y = intervals::magnitude(x);
  }
  const Bounds& bounds = operation(node.op).bounds;
  const auto bound =
      node.type == Type::boolean && bounds.boolean != nullptr ? bounds.boolean : bounds.integer;
  return bound != nullptr ? bound(x, y) : Interval{};
}

bool compares_labels(const Graph& graph, const Node& node, std::span<const Table> tables) {
  if (!Labels::may_serve(graph, node)) {
    return false;
  }
  const Table& x = tables[graph.nodes[node.args[0]].table];
  const Table& y = tables[graph.nodes[node.args[1]].table];
  return x.labels != nullptr && y.labels != nullptr && x.labelled_with == y.labelled_with;
}

Range bound_by_labels(const Graph& graph, const Node& node, std::span<const Table> tables,
                      std::span<const Range> ranges) {
  const auto labels = [&](int side) {
    const Node& read = graph.nodes[node.args[side]];
    return interval_of(bound_read(read, *tables[read.table].labels, 0, ranges));
  };
  return range_of(operation(node.op).bounds.integer(labels(0), labels(1)));
}

// If each operand has one value, computes the node's own. That settles what intervals cannot,
// such as wrapping and the last bit of a function.
void pin(const Graph& graph, NodeId id, std::span<const Table> tables, std::span<Range> ranges) {
  const Node& node = graph.nodes[id];
  std::array<Value, 3> operands;
  for (int i = 0; i < node.arg_count; ++i) {
    const Range& range = ranges[node.args[i]];
    // The bounds of a zero do not tell its sign.
    const bool single = is_floating(graph.nodes[node.args[i]].type)
                            ? range.low == range.high && range.low != 0 && !range.maybe_nan
                            : range.min == range.max;
    if (!single) {
      return;
    }
    operands[i] = {range.min, range.low};
  }
  const Value value = apply(graph, id, std::span(operands).first(node.arg_count), tables);
  ranges[id] = is_floating(node.type) ? range_of_float(rounded_to(node.type, value.f))
                                      : Range{value.i, value.i};
}

// `score` is null if nobody needs the bounds of floats that are not exact.
void bound_nodes(const Graph& graph, std::span<const Table> tables, const Box& box,
                 const Range* score, std::int64_t scan_limit, std::span<Range> ranges) {
  const auto count = static_cast<NodeId>(graph.nodes.size());
  for (NodeId id = 0; id < count; ++id) {
    const Node& node = graph.nodes[id];
    Range& range = ranges[id];
    switch (node.op) {
      case Op::score:
        range = score != nullptr ? *score : kAnyFloat;
        continue;
      case Op::b:
        range = range_of(interval_of(box.b));
        continue;
      case Op::h:
        range = range_of(interval_of(box.h));
        continue;
      case Op::q:
        range = range_of(interval_of(box.q));
        continue;
      case Op::kv:
        range = range_of(interval_of(box.kv));
        continue;
      case Op::constant:
        range = is_floating(node.type) ? range_of_float(node.constant.f)
                                       : Range{node.constant.i, node.constant.i};
        continue;
      case Op::read:
        range = is_floating(node.type) && !node.exact && score == nullptr
                    ? kAnyFloat
                    : bound_read(node, tables[node.table], scan_limit, ranges);
        continue;
      case Op::row:
        range = bound_table_row(node, tables[node.table], ranges);
        continue;
      case Op::dot: {
        const Dims& sizes = tables[graph.nodes[node.args[0]].table].sizes;
        range = kAnyFloat;
        if (node.exact && sizes[sizes.size() - 1] <= scan_limit) {
          pin(graph, id, tables, ranges);
        }
        continue;
      }
      default:
        break;
    }
    const Type operand_type = graph.nodes[node.args[0]].type;
    if (is_floating(node.type)) {
      range = bound_float(node, operand_type, ranges);
      if (node.exact && range.low != range.high) {
        pin(graph, id, tables, ranges);
      }
    } else if (is_floating(operand_type)) {
      range = bound_from_float(node, ranges);
    } else {
      const Interval interval = bound_integer(graph, node, ranges);
      range = range_of(interval);
      if (!interval.single() && compares_labels(graph, node, tables)) {
        range = bound_by_labels(graph, node, tables, ranges);
      }
      if (interval.min == intervals::kLeast) {
        pin(graph, id, tables, ranges);
      }
    }
  }
}

}  // namespace

void analyze(const Graph& graph, std::span<const Table> tables, const Box& box,
             std::int64_t scan_limit, std::span<Range> ranges) {
  bound_nodes(graph, tables, box, nullptr, scan_limit, ranges);
}

void analyze_scores(const Graph& graph, std::span<const Table> tables, const Box& box,
                    const Range& score, std::int64_t scan_limit, std::span<Range> ranges) {
  bound_nodes(graph, tables, box, &score, scan_limit, ranges);
}

}  // namespace flexattn::expr
