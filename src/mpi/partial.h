#pragma once

// Attention over some of the keys, to which more are added.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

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

}  // namespace flexattn::mpi
