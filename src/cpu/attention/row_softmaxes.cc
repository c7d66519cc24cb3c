#include "cpu/attention/row_softmaxes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/scalar.h"

namespace flexattn::cpu {
namespace {

// Below this, rounding the lse changes a weight by less than 8e-6 of itself.
constexpr float kHugeLse = 256;
constexpr double kNone = -std::numeric_limits<double>::infinity();

}  // namespace

RowSoftmaxes::RowSoftmaxes(const plan::Problem& problem, const plan::Arguments& forward)
    : problem_(problem),
      forward_(forward),
      scale_(problem.score_graph() != nullptr ? 1 : static_cast<float>(forward.scale)) {
  if (!finds_huge_row()) {
    return;
  }
  std::int64_t tokens = 0;
  for (const plan::Request& request : problem.requests) {
    first_tokens_.push_back(tokens);
    tokens += request.q_len;
  }
  measured_.resize(tokens * problem.heads);
}

bool RowSoftmaxes::finds_huge_row() const {
  for (std::int32_t b = 0; b < std::ssize(problem_.requests); ++b) {
    for (std::int32_t head = 0; head < problem_.heads; ++head) {
      for (std::int32_t token = 0; token < problem_.requests[b].q_len; ++token) {
        if (is_huge({b, -1, head, token, 0})) {
          return true;
        }
      }
    }
  }
  return false;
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

bool RowSoftmaxes::is_huge(const Query& query) const {
  const float lse = given_lse(query);
  return std::abs(lse) >= kHugeLse && std::isfinite(lse);
}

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
