#include "mpi/partial.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "flexattn/merge.h"

namespace flexattn::mpi {
namespace {

constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// Below this, rounding an lse changes its part's weight by less than 8e-6 of itself.
constexpr float kHugeScore = 256;

float max_or_nan(float a, float b) { return b > a || std::isnan(b) ? b : a; }

float pivot_of(float max_score) {
  return std::abs(max_score) >= kHugeScore && std::isfinite(max_score) ? max_score : 0;
}

// An lse that counts from one pivot, as one that counts from another. Only an empty row has -inf.
float moved(float lse, float from, float to) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  return lse == kNoScore ? lse : static_cast<float>(std::max(double{from} - to + lse, kLowest));
}

// A float for each row of a Partial, in row-major order. All dimensions but the last are evenly
// spaced.
class PerRow {
 public:
  explicit PerRow(const Tensor& rows)
      : data_(rows.data_as<float>()),
        length_(rows.size(-1)),
        line_step_(rows.stride(-2)),
        step_(rows.stride(-1)) {}

  float& operator[](std::int64_t row) const {
    return data_[row / length_ * line_step_ + row % length_ * step_];
  }

 private:
  float* data_;
  std::int64_t length_;
  std::int64_t line_step_;
  std::int64_t step_;
};

// Merges into `result`, which may be one of the parts, and uses the parts' lse up. `sinks` has one
// for each row, or none. Returns the pivots, which count the sinks as scores.
std::vector<float> merge_parts(std::span<const Partial> parts, std::vector<float> sinks,
                               const Partial& result, const Execution& execution) {
  const std::int64_t rows = result.lse.numel();
  std::vector<float> tops(rows, kNoScore);
  for (const Partial& part : parts) {
    const PerRow max_scores(part.max_scores);
    for (std::int64_t row = 0; row < rows; ++row) {
      tops[row] = max_or_nan(tops[row], max_scores[row]);
    }
  }
  std::vector<float> pivots(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    pivots[row] = pivot_of(sinks.empty() ? tops[row] : max_or_nan(tops[row], sinks[row]));
    if (!sinks.empty()) {
      sinks[row] = moved(sinks[row], 0, pivots[row]);
    }
  }
  std::vector<AttentionState> states;
  for (const Partial& part : parts) {
    const PerRow lse(part.lse);
    const PerRow max_scores(part.max_scores);
    for (std::int64_t row = 0; row < rows; ++row) {
      lse[row] = moved(lse[row], pivot_of(max_scores[row]), pivots[row]);
    }
    states.push_back({part.out, part.lse});
  }
  merge_states(states, result.out,
               {.sinks = sinks.empty() ? Tensor() : Tensor(sinks),
                .lse = result.lse,
                .execution = execution});
  const PerRow max_scores(result.max_scores);
  for (std::int64_t row = 0; row < rows; ++row) {
    max_scores[row] = tops[row];
  }
  return pivots;
}

// Writes to `result` the attention of `q`, which `options` place, over `keys` alone.
void attend(const Tensor& q, const PlacedKeys& keys, const Partial& result,
            const AttentionOptions& options) {
  AttentionOptions local = options;
  local.kv_offset = keys.position;
  if (options.kv_lens.defined()) {
    std::vector<std::int64_t> lengths = integers("kv_lens", options.kv_lens, q.size(0));
    for (std::int64_t& length : lengths) {
      length = std::clamp<std::int64_t>(length - keys.position, 0, keys.k.size(2));
    }
    local.kv_lens = std::move(lengths);
  }
  const auto row_of = [&](const Expr& b, const Expr& head, const Expr& query) {
    const Expr own = options.q_offsets.defined() ? Expr(Captured(options.q_offsets)(b)) : Expr(0);
    return (b * q.size(1) + head) * q.size(2) + (query - own - options.q_offset.value_or(0));
  };
  result.compute(local, row_of, [&](const Tensor& out, const AttentionOptions& given) {
    attention(q, keys.k, keys.v.slice(3, 0, out.size(3)), out, given);
  });
}

}  // namespace

Partial Partial::empty(const Dims& sizes) {
  const Dims rows(std::span(sizes.begin(), sizes.end() - 1));
  Partial partial{Tensor::empty(DType::f32, sizes), Tensor::empty(DType::f32, rows),
                  Tensor::empty(DType::f32, rows)};
  partial.clear();
  return partial;
}

Partial Partial::queries(Span rows) const {
  const auto slice = [&](const Tensor& all) { return all.slice(2, rows.begin, rows.end); };
  return {slice(out), slice(lse), slice(max_scores)};
}

void Partial::clear() const {
  for (const Tensor* rows : {&lse, &max_scores}) {
    rows->copy_from(Tensor(&kNoScore, {}).expand(rows->sizes()));
  }
}

void Partial::compute(AttentionOptions options, const RowOf& row_of, const Attend& attend) const {
  options.sinks = {};
  options.lse = lse;
  options.max_scores = max_scores;
  attend(out, options);

  const PerRow tops(max_scores);
  std::vector<float> pivots(lse.numel());
  for (std::int64_t row = 0; row < std::ssize(pivots); ++row) {
    pivots[row] = pivot_of(tops[row]);
  }
  if (std::ranges::count(pivots, 0.0F) == std::ssize(pivots)) {
    return;
  }
  // The scores again, less the pivots, and without values.
  const Captured pivot{Tensor(pivots)};
  const ScoreMod own = options.score_mod;
  options.score_mod = [&](const Expr& score, const Expr& b, const Expr& h, const Expr& q,
                          const Expr& kv) {
    return to_float(own.defined() ? own(score, b, h, q, kv) : score) -
           pivot(row_of(b, h - options.head_offset.value_or(0), q));
  };
  options.lse = Tensor::empty(DType::f32, lse.sizes());
  options.max_scores = {};
  attend(out.slice(-1, 0, 0), options);
  const PerRow from(options.lse);
  const PerRow to(lse);
  for (std::int64_t row = 0; row < std::ssize(pivots); ++row) {
    to[row] = pivots[row] != 0 ? from[row] : to[row];
  }
}

void Partial::merge(const Partial& other, const Execution& execution) const {
  merge_parts(std::array{*this, other}, {}, *this, execution);
}

void merge_finally(std::span<const Partial> parts, const Call& call, std::int64_t first_row,
                   const Partial& result) {
  const std::int64_t queries = call.out.rank() == 4 ? call.out.size(2) : 1;
  std::vector<float> sinks;
  if (call.options.sinks.defined()) {
    const Tensor of_heads = call.options.sinks.to(DType::f32);
    const float* values = of_heads.data_as<float>();
    for (std::int64_t row = first_row, end = row + result.lse.numel(); row < end; ++row) {
      sinks.push_back(values[row / queries % call.out.size(1)]);
    }
  }
  const std::vector<float> pivots =
      merge_parts(parts, std::move(sinks), result, call.options.execution);
  const PerRow lse(result.lse);
  for (std::int64_t row = 0; row < std::ssize(pivots); ++row) {
    lse[row] += pivots[row];
  }
}

Sum::Sum(const Call& call, std::int64_t terms, std::int64_t queries) {
  Dims sizes = call.out.sizes();
  if (terms > 1) {
    sizes[2] = std::min(sizes[2], queries);
    term_ = Partial::empty(sizes);
  }
  do {
    levels_.push_back(Partial::empty(call.out.sizes()));
    terms = ceil_div(terms, kRadix);
  } while (terms > 1);
}

void Sum::add(const Tensor& q, Span rows, const PlacedKeys& keys, std::int64_t earlier,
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

Partial Sum::finish(const Execution& execution) const {
  for (std::size_t level = 1; level < levels_.size(); ++level) {
    levels_[level].merge(levels_[level - 1], execution);
  }
  return levels_.back();
}

}  // namespace flexattn::mpi
