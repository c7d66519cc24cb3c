#pragma once

// Attention over some of the keys, to which more are added.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "core/math.h"
#include "flexattn/attention.h"
#include "flexattn/merge.h"
#include "mpi/checks.h"

namespace flexattn::mpi {

inline constexpr float kNoScore = -std::numeric_limits<float>::infinity();

inline float max_or_nan(float a, float b) { return b > a || std::isnan(b) ? b : a; }

// Float32 results without sinks, dense or ragged. `max_scores` is set only if the caller wants it.
struct Partial {
  Tensor out;
  Tensor lse;
  Tensor max_scores;

  // Rows that have seen no key, for an output of `sizes`.
  static Partial empty(const Dims& sizes, const AttentionOptions& options) {
    const auto per_row = [&] {
      const Tensor rows = Tensor::empty(DType::f32, std::span(sizes.begin(), sizes.end() - 1));
      std::fill_n(rows.data_as<float>(), rows.numel(), kNoScore);
      return rows;
    };
    return {Tensor::empty(DType::f32, sizes), per_row(),
            options.max_scores.defined() ? per_row() : Tensor()};
  }

  // Of dense results.
  Partial queries(Span rows) const {
    const auto slice = [&](const Tensor& all) { return all.slice(2, rows.begin, rows.end); };
    return {slice(out), slice(lse), max_scores.defined() ? slice(max_scores) : Tensor()};
  }

  // `options` for a call that writes here.
  AttentionOptions as_output_of(AttentionOptions options) const {
    options.sinks = {};
    options.lse = lse;
    options.max_scores = max_scores;
    return options;
  }

  // Makes the rows empty again.
  void clear() const {
    for (const Tensor* rows : {&lse, &max_scores}) {
      if (rows->defined()) {
        rows->copy_from(Tensor(&kNoScore, {}).expand(rows->sizes()));
      }
    }
  }

  // Takes in dense results over other keys.
  void merge(const Partial& other, const Execution& execution) const {
    const std::array<AttentionState, 2> parts = {{{out, lse}, {other.out, other.lse}}};
    merge_states(parts, out, {.lse = lse, .execution = execution});
    if (max_scores.numel() == 0) {
      return;
    }
    // Batch entries and heads are evenly spaced, and queries adjacent, in any slice of `empty`.
    for (std::int64_t line = 0; line < out.size(0) * out.size(1); ++line) {
      float* mine = max_scores.data_as<float>() + line * max_scores.stride(1);
      const float* theirs = other.max_scores.data_as<float>() + line * other.max_scores.stride(1);
      std::transform(mine, mine + out.size(2), theirs, mine, max_or_nan);
    }
  }
};

// Dense keys and values whose first row is at `position`.
struct PlacedKeys {
  Tensor k;
  Tensor v;
  std::int64_t position = 0;
};

// Writes to `result` the attention of `q`, which `options` place, over `keys` alone.
inline void attend(const Tensor& q, const PlacedKeys& keys, const Partial& result,
                   const AttentionOptions& options) {
  AttentionOptions local = result.as_output_of(options);
  local.kv_offset = keys.position;
  if (options.kv_lens.defined()) {
    std::vector<std::int64_t> lengths = integers("kv_lens", options.kv_lens, q.size(0));
    for (std::int64_t& length : lengths) {
      length = std::clamp<std::int64_t>(length - keys.position, 0, keys.k.size(2));
    }
    local.kv_lens = std::move(lengths);
  }
  attention(q, keys.k, keys.v, result.out, local);
}

// Dense results, summed over pieces of keys.
//
// Each merge rounds the lse, and a few hundred in a row would leave the error bound of f32 inputs.
// So those are summed in levels: a level takes kRadix terms, and then is one term of the next.
class Sum {
 public:
  Sum() = default;
  // For at most `terms` pieces of keys for each query, and `queries` queries at a time.
  Sum(const Call& call, std::int64_t terms, std::int64_t queries) {
    Dims sizes = call.out.sizes();
    if (terms > 1) {
      sizes[2] = std::min(sizes[2], queries);
      term_ = Partial::empty(sizes, call.options);
    }
    do {
      levels_.push_back(Partial::empty(call.out.sizes(), call.options));
      terms = ceil_div(terms, kRadix);
    } while (terms > 1 && call.q.dtype() == DType::f32);
  }

  // Adds the attention of `rows` of `q`, which `options` place, and which have `earlier` terms.
  void add(const Tensor& q, Span rows, const PlacedKeys& keys, std::int64_t earlier,
           const AttentionOptions& options) const {
    const Tensor queries = q.slice(2, rows.begin, rows.end);
    const Partial lowest = levels_[0].queries(rows);
    if (earlier == 0) {
      attend(queries, keys, lowest, options);
      return;
    }
    const Partial term = term_.queries({0, rows.size()});
    attend(queries, keys, term, options);
    lowest.merge(term, options.execution);
    std::int64_t terms = earlier + 1;
    for (std::size_t level = 0; level + 1 < levels_.size() && terms % kRadix == 0; ++level) {
      const Partial full = levels_[level].queries(rows);
      levels_[level + 1].queries(rows).merge(full, options.execution);
      full.clear();
      terms /= kRadix;
    }
  }

  // Call it once.
  Partial finish(const Execution& execution) const {
    for (std::size_t level = 1; level < levels_.size(); ++level) {
      levels_[level].merge(levels_[level - 1], execution);
    }
    return levels_.back();
  }

 private:
  static constexpr std::int64_t kRadix = 16;

  std::vector<Partial> levels_;
  Partial term_;
};

}  // namespace flexattn::mpi
