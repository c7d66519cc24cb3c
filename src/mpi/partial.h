#pragma once

// Attention over some of the keys, to which more are added.

#include <functional>
#include <span>
#include <vector>

#include "core/math.h"
#include "flexattn/attention.h"
#include "mpi/checks.h"

namespace flexattn::mpi {

// Float32 results without sinks, dense or ragged.
//
// Beside a huge score, as when every key of a row carries a bias of -1e9, a float32 lse would lose
// the sum of the weights, which merging needs. So such a row's `lse` counts from a pivot, which is
// its max score. Other rows have a pivot of 0.
struct Partial {
  Tensor out;
  Tensor lse;
  Tensor max_scores;

  // Rows that have seen no key, for an output of `sizes`.
  static Partial empty(const Dims& sizes);

  // Of dense results.
  Partial queries(Span rows) const;

  // Makes the rows empty again.
  void clear() const;

  // The number of a row in row-major order. `head` counts from 0, and `q` is a position.
  using RowOf = std::function<Expr(const Expr& b, const Expr& head, const Expr& q)>;
  // Calls `attention`, with as many columns of the values as `out` has.
  using Attend = std::function<void(const Tensor& out, const AttentionOptions& options)>;
  void compute(AttentionOptions options, const RowOf& row_of, const Attend& attend) const;

  // Takes in results over other keys, and uses them up.
  void merge(const Partial& other, const Execution& execution) const;
};

// Merges `parts` and the call's sinks into `result`, whose lse has no pivots, and which may be one
// of them. Each has the shape of one token, with a head for each of the call's rows from
// `first_row` on.
void merge_finally(std::span<const Partial> parts, const Call& call, std::int64_t first_row,
                   const Partial& result);

// Dense keys and values whose first row is at `position`.
struct PlacedKeys {
  Tensor k;
  Tensor v;
  std::int64_t position = 0;
};

// Dense results, summed over pieces of keys.
//
// Each merge rounds the lse, and a few hundred in a row would leave its error bound. So they are
// summed in levels: a level takes kRadix terms, and then is one term of the next.
class Sum {
 public:
  Sum() = default;
  // For at most `terms` pieces of keys for each query, and `queries` queries at a time.
  Sum(const Call& call, std::int64_t terms, std::int64_t queries);

  // Adds the attention of `rows` of `q`, which `options` place, and which have `earlier` terms.
  void add(const Tensor& q, Span rows, const PlacedKeys& keys, std::int64_t earlier,
           const AttentionOptions& options) const;

  // Call it once.
  Partial finish(const Execution& execution) const;

 private:
  static constexpr std::int64_t kRadix = 16;

  std::vector<Partial> levels_;
  Partial term_;
};

}  // namespace flexattn::mpi
