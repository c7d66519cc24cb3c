#pragma once

// Looking at what a mod became.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/access.h"
#include "expr/evaluate.h"
#include "flexattn/mods.h"

namespace flexattn::test {

inline constexpr std::int64_t kMin = std::numeric_limits<std::int64_t>::min();
inline constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <class Mod>
const expr::Graph& graph_of(const Mod& mod) {
  return *detail::Access::graph(mod);
}

struct Outcome {
  expr::Value value;
  bool fault = false;
};

inline Outcome run(const expr::Graph& graph, const expr::Position& at, double score = 0) {
  std::vector<expr::Value> values(graph.nodes.size());
  expr::evaluate(graph, expr::live_tables(graph), at, score, values);
  return {values[graph.result], values[graph.fault].i != 0};
}

// Zeros differ by their sign, and NaN equals NaN.
inline bool same_float(double x, double y) {
  return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
}

inline bool same_graph(const expr::Graph& x, const expr::Graph& y) {
  const auto same_node = [](const expr::Node& m, const expr::Node& n) {
    return m.op == n.op && m.type == n.type && m.args == n.args && m.table == n.table &&
           m.uses == n.uses && m.exact == n.exact && m.constant.i == n.constant.i &&
           same_float(m.constant.f, n.constant.f);
  };
  return std::equal(x.nodes.begin(), x.nodes.end(), y.nodes.begin(), y.nodes.end(), same_node) &&
         x.captures == y.captures && x.names == y.names && x.result == y.result &&
         x.fault == y.fault;
}

template <class Mod>
bool round_trips(const Mod& mod) {
  return same_graph(graph_of(mod), graph_of(Mod::parse(to_string(mod), mod.captures())));
}

}  // namespace flexattn::test
