#include "cpu/attention/row_softmaxes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "core/scalar.h"
#include "core/threads.h"

namespace flexattn::cpu {
namespace {

// Below this, rounding the lse changes a weight by less than 8e-6 of itself.
constexpr float kHugeLse = 256;
constexpr double kNone = -std::numeric_limits<double>::infinity();

}  // namespace

RowSoftmaxes::RowSoftmaxes(const plan::Problem& problem, const plan::Arguments& forward,
                           Measured* measured)
    : problem_(problem),
      forward_(forward),
      scale_(problem.score_graph() != nullptr ? 1 : static_cast<float>(forward.scale)),
      least_huge_(problem.products == Products::int8 ? 0 : kHugeLse),
      measured_(measured) {}

bool RowSoftmaxes::is_huge_lse(float lse) const {
  return std::abs(lse) >= least_huge_ && std::isfinite(lse);
}

void RowSoftmaxes::look_for_huge_rows(ThreadPool* pool, int threads) {
  constexpr std::int64_t kRowsPerItem = 8192;
  const std::int64_t lines = std::ssize(problem_.requests) * problem_.heads;
  const std::int64_t rows = problem_.tokens() * problem_.heads;
  const std::int64_t items = std::min(ceil_div(rows, kRowsPerItem), lines);
  std::atomic<bool> found = false;
  parallel_for(pool, threads, items, [&](std::int64_t item, int /*worker*/) {
    const std::int64_t each = ceil_div(lines, items);
    for (std::int64_t line = item * each; line < std::min((item + 1) * each, lines); ++line) {
      const std::int64_t b = line / problem_.heads;
      const std::byte* lse = problem_.query_row(forward_.lse, b, line % problem_.heads, 0);
      for (std::int64_t token = 0; token < problem_.requests[b].q_len; ++token) {
        if (is_huge_lse(load_as<float>(lse + token * forward_.lse.token_step, 0))) {
          found = true;
          return;
        }
      }
    }
  });
  any_huge_ = found;
  // Measuring a row reads its entry, as all passes over a panel do.
  std::uninitialized_value_construct_n(measured_, any_huge_ ? rows : 0);
}

float RowSoftmaxes::given_lse(const Query& query) const {
  return load_as<float>(problem_.query_row(forward_.lse, query.request, query.head, query.token),
                        0);
}

double RowSoftmaxes::sink(const Query& query) const {
  const plan::Rows& sinks = forward_.sinks;
  return sinks.data != nullptr
             ? round_to_float32(load_double(sinks.row(0, query.head, 0), sinks.dtype, 0))
             : kNone;
}

bool RowSoftmaxes::is_huge(const Query& query) const { return is_huge_lse(given_lse(query)); }

void RowSoftmaxes::set_measured(const Query& query, const ExpSum& keys) {
  ExpSum all = keys;
  all.add(sink(query), 1);
  // The shift is the exact product of a score and the scale, so dividing gives that score back.
  const double top = keys.sum > 0 ? keys.shift : 0;
  measured_[index(query)] = {{scale_ != 0 ? static_cast<float>(top / scale_) : 0,
                              static_cast<float>(all.shift - top + std::log(all.sum))},
                             static_cast<float>(std::exp(sink(query) - all.shift) / all.sum)};
}

// A NaN goes into the pivot, which spares the scores of -inf.
RowSoftmax RowSoftmaxes::of(const Query& query) const {
  if (any_huge() && is_huge(query)) {
    return measured_[index(query)].softmax;
  }
  const float lse = given_lse(query);
  return std::isnan(lse) ? RowSoftmax{lse, 0} : RowSoftmax{0, lse};
}

double RowSoftmaxes::sink_weight(const Query& query) const {
  if (sink(query) == kNone) {
    return 0;
  }
  return any_huge() && is_huge(query) ? measured_[index(query)].sink_weight
                                      : std::exp(std::min(sink(query) - given_lse(query), 0.0));
}

}  // namespace flexattn::cpu
