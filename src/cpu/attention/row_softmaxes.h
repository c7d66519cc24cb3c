#pragma once

// What the backward pass turns each row's scores into weights with.
//
// Mostly that is the forward call's lse. Beside a huge score, as when every key of a row carries a
// bias of -1e9, a float32 lse has lost the sum of the weights. Such rows are measured again first.
// So are all rows after int8 products, whose lse is that of other scores.

#include <cstdint>

#include "cpu/attention/exp_sum.h"
#include "cpu/engines/tiles.h"
#include "plan/problem.h"

namespace flexattn::cpu {

// A score's weight is exp((score - pivot) * scale - lse).
struct RowSoftmax {
  float pivot = 0;
  float lse = 0;
};

class RowSoftmaxes {
 public:
  struct Measured {
    RowSoftmax softmax;
    float sink_weight = 0;
  };

  // `measured` has room for every row.
  RowSoftmaxes(const plan::Problem& problem, const plan::Arguments& forward, Measured* measured);

  // Before anything else.
  void look_for_huge_rows(ThreadPool* pool, int threads);

  // What the scores in a tile must be multiplied by: a score mod has done that already.
  float scale() const { return scale_; }

  bool any_huge() const { return any_huge_; }
  bool is_huge(const Query& query) const;
  // For each huge row, before the calls below. `keys` leaves the sink out.
  void set_measured(const Query& query, const ExpSum& keys);

  RowSoftmax of(const Query& query) const;
  double sink_weight(const Query& query) const;

 private:
  bool is_huge_lse(float lse) const;
  float given_lse(const Query& query) const;
  double sink(const Query& query) const;
  std::int64_t index(const Query& query) const {
    return (problem_.tokens_before(query.request) + query.token) * problem_.heads + query.head;
  }

  const plan::Problem& problem_;
  const plan::Arguments& forward_;
  float scale_;
  float least_huge_;
  Measured* measured_;
  bool any_huge_ = false;
};

}  // namespace flexattn::cpu
