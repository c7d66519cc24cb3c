#include "expr/ranges.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "core/scalar.h"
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
  if (node.type == Type::float32 && !node.exact) {
    return kAnyFloat;
  }
  std::array<Span, kMaxRank> box;
  for (int dim = 0; dim < node.arg_count; ++dim) {
    box[dim] = reach(ranges[node.args[dim]], table.sizes[dim]);
  }
  const std::optional<Extent> extent = extent_of(table, box, scan_limit);
  if (node.type != Type::float32) {
    if (extent.has_value()) {
      return {extent->min, extent->max};
    }
    return node.type == Type::boolean ? Range{0, 1} : range_of_dtype(table.dtype);
  }
  if (!extent.has_value()) {
    return kAnyFloat;
  }
  const double low = round_to_float32(float_of_key(extent->min));
  const double high = round_to_float32(float_of_key(extent->max));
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

// For an operation on booleans or integers.
Interval bound_integer(const Node& node, std::span<const Range> ranges) {
  using namespace intervals;
  const Interval x = interval_of(ranges[node.args[0]]);
  const Interval y = node.arg_count > 1 ? interval_of(ranges[node.args[1]]) : x;
  const bool boolean = node.type == Type::boolean;
  switch (node.op) {
    case Op::neg:
      return difference({0, 0}, x);
    case Op::abs:
      return magnitude(x);
    case Op::add:
      return sum(x, y);
    case Op::sub:
      return difference(x, y);
    case Op::mul:
      return node.args[0] == node.args[1] ? product(magnitude(x), magnitude(x)) : product(x, y);
    case Op::floor_div:
      return quotient(x, y);
    case Op::mod:
      return modulo(x, y);
    case Op::min:
      return {std::min(x.min, y.min), std::min(x.max, y.max)};
    case Op::max:
      return {std::max(x.min, y.min), std::max(x.max, y.max)};
    case Op::pow:
      return power(x, y);
    case Op::bit_not:
      return boolean ? negation(x) : inverted(x);
    case Op::bit_and:
      return boolean ? Interval{x.min & y.min, x.max & y.max} : bitwise_and(x, y);
    case Op::bit_or:
      return boolean ? Interval{x.min | y.min, x.max | y.max} : bitwise_or(x, y);
    case Op::bit_xor:
      return bitwise_xor(x, y);
    case Op::shift_left:
      return shifted_left(x, y);
    case Op::shift_right:
      return shifted_right(x, y);
    case Op::less:
      return {x.max < y.min, x.min < y.max};
    case Op::less_equal:
      return {x.max <= y.min, x.min <= y.max};
    case Op::equal:
      return equality(x, y);
    case Op::not_equal:
      return negation(equality(x, y));
    case Op::where: {
      const Interval z = interval_of(ranges[node.args[2]]);
      return x.single() ? (x.min != 0 ? y : z) : hull(y, z);
    }
    case Op::cast:
      return x;
    default:
      return {};
  }
}

// If each operand has one value, computes the node's own. That settles what intervals cannot,
// such as wrapping and the last bit of a function.
void pin(const Graph& graph, NodeId id, std::span<const Table> tables, std::span<Range> ranges) {
  const Node& node = graph.nodes[id];
  std::array<Value, 3> operands;
  for (int i = 0; i < node.arg_count; ++i) {
    const Range& range = ranges[node.args[i]];
    // The bounds of a zero do not tell its sign.
    const bool single = graph.nodes[node.args[i]].type == Type::float32
                            ? range.low == range.high && range.low != 0 && !range.maybe_nan
                            : range.min == range.max;
    if (!single) {
      return;
    }
    operands[i] = {range.min, range.low};
  }
  const Value value = apply(graph, id, std::span(operands).first(node.arg_count), tables);
  ranges[id] = node.type == Type::float32 ? range_of_float(round_to_float32(value.f))
                                          : Range{value.i, value.i};
}

}  // namespace

void analyze(const Graph& graph, std::span<const Table> tables, const Box& box,
             std::int64_t scan_limit, std::span<Range> ranges) {
  const auto count = static_cast<NodeId>(graph.nodes.size());
  for (NodeId id = 0; id < count; ++id) {
    const Node& node = graph.nodes[id];
    Range& range = ranges[id];
    switch (node.op) {
      case Op::score:
        range = kAnyFloat;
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
        range = node.type == Type::float32 ? range_of_float(node.constant.f)
                                           : Range{node.constant.i, node.constant.i};
        continue;
      case Op::read:
        range = bound_read(node, tables[node.table], scan_limit, ranges);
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
    if (node.type == Type::float32) {
      range = bound_float(node, ranges);
      if (node.exact && range.low != range.high) {
        pin(graph, id, tables, ranges);
      }
    } else if (graph.nodes[node.args[0]].type == Type::float32) {
      range = bound_from_float(node, ranges);
    } else {
      const Interval interval = bound_integer(node, ranges);
      range = range_of(interval);
      if (interval.min == intervals::kLeast) {
        pin(graph, id, tables, ranges);
      }
    }
  }
}

}  // namespace flexattn::expr
