#pragma once

// How ready-made mods check and read their tables.

#include <initializer_list>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/scalar.h"
#include "flexattn/expr.h"

namespace flexattn::expr {

struct TableRule {
  std::string_view what;     // "alibi's slopes"
  std::string_view must_be;  // "floats of [heads]"
  bool (*accepts)(DType);
  int min_rank;
  int max_rank;
};

inline Tensor checked(const Tensor& table, const TableRule& rule) {
  require(table.defined(), rule.what, " must be ", rule.must_be, ", not an undefined tensor");
  require(
      rule.accepts(table.dtype()) && table.rank() >= rule.min_rank && table.rank() <= rule.max_rank,
      rule.what, " must be ", rule.must_be, ", not ", table.dtype(), " of ", table.sizes());
  return table;
}

// Reads at the last of `indices`, as many as the table has dimensions. A dimension of size 1 is
// read at 0, unless it is among the last `exact_dims`.
inline Expr read_broadcast(const Captured& table, std::initializer_list<Expr> indices,
                           int exact_dims = 0) {
  return guarded([&] {
    const Tensor& values = table.values();
    std::vector<Expr> used(indices.end() - values.rank(), indices.end());
    for (int dim = 0; dim < values.rank() - exact_dims; ++dim) {
      if (values.size(dim) == 1) {
        used[dim] = 0;
      }
    }
    return table.read(used);
  });
}

}  // namespace flexattn::expr
