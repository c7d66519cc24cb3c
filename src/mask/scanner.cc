#include "mask/scanner.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/scalar.h"
#include "expr/scalar_ops.h"

namespace flexattn::mask {
namespace {

using expr::Node;
using expr::NodeId;
using expr::Op;

bool uses_key(const Node& node) { return (node.uses & expr::kUsesKv) != 0; }

// out[i] = function(x[i], y[i]). It returns true, to end a case of the callers' switches.
template <class Out, class In>
struct Lanewise {
  Out* out;
  const In* x;
  const In* y;
  int lanes;

  template <class Function>
  bool operator()(Function function) const {
    for (int i = 0; i < lanes; ++i) {
      out[i] = static_cast<Out>(function(x[i], y[i]));
    }
    return true;
  }
};

template <class In>
bool compare(Op op, const Lanewise<std::int64_t, In>& each) {
  switch (op) {
    case Op::less:
      return each(std::less<>());
    case Op::less_equal:
      return each(std::less_equal<>());
    case Op::equal:
      return each(std::equal_to<>());
    case Op::not_equal:
      return each(std::not_equal_to<>());
    default:
      return false;
  }
}

template <class T>
void select(T* out, const std::int64_t* condition, const T* x, const T* y, int lanes) {
  for (int i = 0; i < lanes; ++i) {
    out[i] = condition[i] != 0 ? x[i] : y[i];
  }
}

}  // namespace

Scanner::Scanner(const expr::Graph& graph, std::span<const expr::Table> tables)
    : graph_(graph), tables_(tables), spread_(graph.nodes.size()) {
  std::int64_t int_count = 0;
  std::int64_t float_count = 0;
  for (const Node& node : graph.nodes) {
    std::int64_t& count = expr::is_floating(node.type) ? float_count : int_count;
    slots_.push_back(count);
    count += kLanes;
    for (const NodeId operand : node.operands()) {
      spread_[operand] = spread_[operand] || uses_key(node);
    }
  }
  ints_.resize(int_count);
  floats_.resize(float_count);
}

void Scanner::scan(const expr::Box& box, bool check_fault, Seen& seen) {
  const auto lanes = static_cast<int>(box.kv.size());
  const auto lanes_of = [&](NodeId id) { return uses_key(graph_.nodes[id]) ? lanes : 1; };
  const NodeId last = check_fault ? std::max(graph_.result, graph_.fault) : graph_.result;
  for (std::int64_t q = box.q.begin; q < box.q.end && (check_fault || !seen.both()); ++q) {
    expr::Position first{box.b.begin, box.h.begin, q, box.kv.begin};
    for (NodeId id = 0; id <= last; ++id) {
      if (q == box.q.begin || (graph_.nodes[id].uses & expr::kUsesQ) != 0) {
        update(id, first, lanes);
      }
    }
    if (check_fault) {
      const std::span faults(ints(graph_.fault), lanes_of(graph_.fault));
      if (const auto found = std::ranges::find(faults, 1); found != faults.end()) {
        first.kv += found - faults.begin();
        expr::throw_fault(graph_, tables_, first, 0);
      }
    }
    const std::span results(ints(graph_.result), lanes_of(graph_.result));
    std::int64_t visible = 0;
    for (const std::int64_t result : results) {
      visible += result;
    }
    seen.visible = seen.visible || visible > 0;
    seen.hidden = seen.hidden || visible < std::ssize(results);
  }
}

void Scanner::update(NodeId id, const expr::Position& first, int lanes) {
  const Node& node = graph_.nodes[id];
  const int computed = uses_key(node) ? lanes : 1;
  const int needed = spread_[id] ? lanes : computed;
  compute(id, first, computed);
  if (!is_float(id)) {
    std::fill(ints(id) + computed, ints(id) + needed, std::int64_t{*ints(id)});
    return;
  }
  double* const values = floats(id);
  for (int i = 0; i < (node.exact && node.type == expr::Type::float32 ? computed : 0); ++i) {
    values[i] = round_to_float32(values[i]);
  }
  std::fill(values + computed, values + needed, double{*values});
}

void Scanner::compute(NodeId id, const expr::Position& first, int lanes) {
  const Node& node = graph_.nodes[id];
  switch (node.op) {
    case Op::b:
      *ints(id) = first.b;
      return;
    case Op::h:
      *ints(id) = first.h;
      return;
    case Op::q:
      *ints(id) = first.q;
      return;
    case Op::kv:
      std::iota(ints(id), ints(id) + lanes, first.kv);
      return;
    case Op::score:
    case Op::constant:
      if (is_float(id)) {
        *floats(id) = node.constant.f;
      } else {
        *ints(id) = node.constant.i;
      }
      return;
    case Op::where:
      if (is_float(id)) {
        select(floats(id), ints(node.args[0]), floats(node.args[1]), floats(node.args[2]), lanes);
      } else {
        select(ints(id), ints(node.args[0]), ints(node.args[1]), ints(node.args[2]), lanes);
      }
      return;
    default:
      break;
  }
  bool done = false;
  if (node.op == Op::read) {
    done = compute_read(id, lanes);
  } else if (node.op != Op::row && node.op != Op::dot) {
    done = is_float(node.args[0]) ? compute_on_floats(id, lanes) : compute_on_ints(id, lanes);
  }
  if (!done) {
    compute_by_apply(id, lanes);
  }
}

bool Scanner::compute_on_ints(NodeId id, int lanes) {
  using Int = std::int64_t;
  using Bits = std::uint64_t;  // Wraps.
  const Node& node = graph_.nodes[id];
  const Int* const x = ints(node.args[0]);
  const Int* const y = ints(node.args[node.arg_count - 1]);
  if (is_float(id)) {
    return Lanewise<double, Int>{floats(id), x, y, lanes}([](Int a, Int) { return a; });
  }
  const Lanewise<Int, Int> each{ints(id), x, y, lanes};
  switch (node.op) {
    case Op::cast:
      return each([](Int a, Int) { return a; });
    case Op::neg:
      return each([](Bits a, Int) { return -a; });
    case Op::abs:
      return each([](Int a, Bits bits) { return a < 0 ? -bits : bits; });
    case Op::add:
      return each(std::plus<Bits>());
    case Op::sub:
      return each(std::minus<Bits>());
    case Op::mul:
      return each(std::multiplies<Bits>());
    case Op::floor_div:
      return each([](Int a, Int b) { return expr::floor_div(a, b); });
    case Op::mod:
      return each([](Int a, Int b) { return expr::floor_mod(a, b); });
    case Op::min:
      return each([](Int a, Int b) { return std::min(a, b); });
    case Op::max:
      return each([](Int a, Int b) { return std::max(a, b); });
    case Op::bit_not:
      return each(
          [all = node.type == expr::Type::boolean ? 1 : -1](Int a, Int) { return a ^ all; });
    case Op::bit_and:
      return each(std::bit_and<>());
    case Op::bit_or:
      return each(std::bit_or<>());
    case Op::bit_xor:
      return each(std::bit_xor<>());
    case Op::shift_left:
      return each([](Bits a, Bits count) { return count < 64 ? a << count : 0; });
    case Op::shift_right:
      return each([](Int a, Bits count) { return a >> std::min<Bits>(count, 63); });
    default:
      return compare(node.op, each);
  }
}

bool Scanner::compute_on_floats(NodeId id, int lanes) {
  const Node& node = graph_.nodes[id];
  const double* const x = floats(node.args[0]);
  const double* const y = floats(node.args[node.arg_count - 1]);
  if (!is_float(id)) {
    return compare(node.op, Lanewise<std::int64_t, double>{ints(id), x, y, lanes});
  }
  const Lanewise<double, double> each{floats(id), x, y, lanes};
  switch (node.op) {
    case Op::abs:
      return each([](double a, double) { return std::abs(a); });
    case Op::add:
      return each(std::plus<>());
    case Op::sub:
      return each(std::minus<>());
    case Op::mul:
      return each(std::multiplies<>());
    case Op::div:
      return each(std::divides<>());
    default:
      return false;
  }
}

bool Scanner::compute_read(NodeId id, int lanes) {
  const Node& node = graph_.nodes[id];
  const expr::Table& table = tables_[node.table];
  if (!table.has_elements()) {
    return false;
  }
  std::int64_t base = 0;
  std::array<std::int64_t, kLanes> offsets;
  std::fill_n(offsets.begin(), lanes, 0);
  for (int dim = 0; dim < node.arg_count; ++dim) {
    const std::int64_t* const index = ints(node.args[dim]);
    const std::int64_t size = table.sizes[dim];
    const std::int64_t stride = table.strides[dim];
    if (!uses_key(graph_.nodes[node.args[dim]])) {
      base += expr::clamp_index(*index, size) * stride;
      continue;
    }
    for (int i = 0; i < lanes; ++i) {
      offsets[i] += expr::clamp_index(index[i], size) * stride;
    }
  }
  const void* const data = table.data;
  const DType dtype = table.dtype;
  const std::span wanted(offsets.data(), lanes);
  if (is_float(id)) {
    std::ranges::transform(wanted, floats(id),
                           [=](std::int64_t at) { return load_double(data, dtype, base + at); });
  } else {
    std::ranges::transform(wanted, ints(id),
                           [=](std::int64_t at) { return load_int(data, dtype, base + at); });
  }
  return true;
}

void Scanner::compute_by_apply(NodeId id, int lanes) {
  const Node& node = graph_.nodes[id];
  std::array<expr::Value, kMaxRank> operands;
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < node.arg_count; ++i) {
      if (is_float(node.args[i])) {
        operands[i].f = floats(node.args[i])[lane];
      } else {
        operands[i].i = ints(node.args[i])[lane];
      }
    }
    const expr::Value value =
        expr::apply(graph_, id, std::span(operands).first(node.arg_count), tables_);
    if (is_float(id)) {
      floats(id)[lane] = value.f;
    } else {
      ints(id)[lane] = value.i;
    }
  }
}

}  // namespace flexattn::mask
