#include "reference/backward.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/scalar.h"
#include "core/threads.h"
#include "plan/selection.h"
#include "reference/row.h"

namespace flexattn::reference {
namespace {

using Eigen::MatrixXd;
using Eigen::VectorXd;

void store(const plan::Rows& rows, std::byte* row, const VectorXd& values) {
  for (std::int64_t d = 0; d < values.size(); ++d) {
    store_double(row, rows.dtype, d * rows.dim_stride, values[d]);
  }
}

// The nodes of the mod's derivative at a score.
struct ModValues {
  std::vector<expr::Value> exact;
  // For a bound: as float32 computes them at the score and at either side of it. Each is empty
  // unless some comparison then comes out otherwise.
  std::array<std::vector<expr::Value>, 3> across_kinks;
};

class Pass {
 public:
  Pass(const plan::Problem& problem, const plan::Backward& call, const BoundTerms* bound)
      : problem_(problem),
        call_(call),
        bound_(bound),
        sinks_(problem.heads),
        largest_(problem.heads) {
    for (const Tensor& gradient : call.d_tables) {
      tables_.emplace_back(gradient.numel());
    }
    if (bound != nullptr && bound->for_any_input) {
      rounding_ = call.derivative.graph;
      for (std::size_t id = 0; id < rounding_.nodes.size(); ++id) {
        expr::Node& node = rounding_.nodes[id];
        node.exact = node.exact || node.type == expr::Type::float32;
        if (node.type == expr::Type::boolean && (node.uses & expr::kUsesScore) != 0) {
          comparisons_.push_back(id);
        }
      }
    }
  }

  double run(const Execution& execution) {
    // Any head may add to any entry of a table.
    const int threads = call_.derivative.terms.empty() ? thread_count(execution) : 1;
    parallel_for(execution.pool, threads, problem_.kv_heads,
                 [&](std::int64_t kv_head, int /*worker*/) { run_kv_head(kv_head); });
    for (std::int64_t head = 0; call_.d_sinks.data != nullptr && head < problem_.heads; ++head) {
      store_double(call_.d_sinks.row(0, head, 0), call_.d_sinks.dtype, 0, sinks_[head]);
    }
    for (std::size_t index = 0; index < tables_.size(); ++index) {
      if (const Tensor& gradient = call_.d_tables[index]; gradient.numel() > 0) {
        gradient.copy_from(Tensor(tables_[index].data(), gradient.sizes()));
      }
    }
    return largest_.empty() ? 0 : std::ranges::max(largest_);
  }

 private:
  double signed_or_not(double value) const { return bound_ != nullptr ? std::abs(value) : value; }
  template <class Values>
  Values signed_or_not(const Values& values) const {
    return bound_ != nullptr ? Values(values.cwiseAbs()) : values;
  }

  // One such as 1 - tanh^2 has an error that does not shrink with it, and one beside a kink may be
  // off by all of its jump.
  double derivative(const ModValues& values, expr::NodeId node) const {
    const double value = values.exact[node].f;
    if (bound_ == nullptr) {
      return value;
    }
    double jump = 0;
    for (const std::vector<expr::Value>& other : values.across_kinks) {
      jump = other.empty() ? jump : std::max(jump, std::abs(other[node].f - value));
    }
    return std::max(std::abs(value), 1.0) + jump / bound_->relative;
  }

  // `products` is the score with each product replaced by its magnitude.
  void evaluate(expr::Position position, const Logit& logit, double products,
                ModValues& values) const {
    position.kv = logit.position;
    values.exact.resize(call_.derivative.graph.nodes.size());
    expr::evaluate(call_.derivative.graph, call_.forward.score_tables, position, logit.scaled,
                   values.exact);
    for (int side = -1; side <= 1 && !comparisons_.empty(); ++side) {
      std::vector<expr::Value>& other = values.across_kinks[side + 1];
      other.resize(values.exact.size());
      expr::evaluate(rounding_, call_.forward.score_tables, position,
                     logit.scaled + side * 0x1p-19 * (1 + products), other);
      if (std::ranges::all_of(comparisons_,
                              [&](std::size_t id) { return other[id].i == values.exact[id].i; })) {
        other.clear();
      }
    }
  }

  void run_kv_head(std::int64_t kv_head) {
    Head sums;
    for (std::int64_t b = 0; b < std::ssize(problem_.requests); ++b) {
      const plan::Request& request = problem_.requests[b];
      const std::int64_t keys = std::max(call_.goal.dense_keys, request.kv_len);
      if (b == 0 || !call_.goal.shared_k) {
        sums.keys = MatrixXd::Zero(problem_.qk_dim, keys);
      }
      if (b == 0 || !call_.goal.shared_v) {
        sums.values = MatrixXd::Zero(problem_.v_dim, keys);
      }
      const Head head = load_head(problem_, call_.forward, b, kv_head);
      const Head operands{head.numbers, signed_or_not(head.keys), signed_or_not(head.values)};
      for (std::int64_t row = 0; row < problem_.group() * request.q_len; ++row) {
        const Query query{b, kv_head * problem_.group() + row / request.q_len, row % request.q_len};
        run_query(query, attend(problem_, call_.forward, head, query), operands, sums);
      }
      for (std::int64_t key = 0; key < keys; ++key) {
        if (call_.d_k.data != nullptr) {
          store(call_.d_k, problem_.key_row(call_.d_k, b, kv_head, key), sums.keys.col(key));
        }
        if (call_.d_v.data != nullptr) {
          store(call_.d_v, problem_.key_row(call_.d_v, b, kv_head, key), sums.values.col(key));
        }
      }
    }
  }

  void run_query(Query query, const Row& row, const Head& head, Head& sums) {
    const auto own = [&](const plan::Rows& rows) {
      return problem_.query_row(rows, query.request, query.head, query.token);
    };
    const auto input = [&](const plan::Rows& rows, std::int64_t dim) {
      return signed_or_not(load(rows, own(rows), dim));
    };
    const VectorXd q = input(call_.forward.q, problem_.qk_dim);
    const VectorXd d_out = input(call_.d_out, problem_.v_dim);
    const double d_lse = call_.d_lse.data != nullptr ? input(call_.d_lse, 1)[0] : 0;
    const auto weight_of = [&](double score) {
      return score == -kInfinity ? 0 : std::exp(score - row.shift) / row.sum;
    };

    const auto d_weight = [&](const Logit& logit) {
      // A dropped key hides its value, but not what is wrong with the row's own dO.
      return logit.kept == 0 ? 0 * d_out.sum()
                             : logit.kept * d_out.dot(head.values.col(logit.column));
    };

    // What every logit's gradient has in common.
    double common = d_lse;
    for (const Logit& logit : row.logits) {
      if (logit.score != -kInfinity) {
        common += signed_or_not(-weight_of(logit.score) * d_weight(logit));
      }
    }
    if (row.sink != -kInfinity) {
      sinks_[query.head] += weight_of(row.sink) * common;
    }
    note_score(query, row.sink);
    note_score(query, row.lse);

    VectorXd d_q = VectorXd::Zero(problem_.qk_dim);
    ModValues values;
    for (const Logit& logit : row.logits) {
      const double weight = weight_of(logit.score);
      if (weight == 0) {
        continue;
      }
      const double products =
          bound_ != nullptr && bound_->for_any_input
              ? std::abs(call_.forward.scale) * q.dot(head.keys.col(logit.column))
              : 0;
      note_score(query, products);
      note_score(query, logit.scaled);
      note_score(query, logit.score);
      const std::int64_t key = head.numbers[logit.column];
      double gradient = weight * (d_weight(logit) + common);
      if (problem_.score_graph() != nullptr) {
        evaluate(row.position, logit, products, values);
        add_to_tables(gradient, values);
        gradient *= derivative(values, call_.derivative.slope);
      }
      gradient *= signed_or_not(call_.forward.scale);
      if (gradient != 0) {  // As for the soft cap of an infinite score.
        d_q += gradient * head.keys.col(logit.column);
        sums.keys.col(key) += gradient * q;
      }
      if (logit.kept != 0) {
        sums.values.col(key) += weight * logit.kept * d_out;
      }
    }
    if (call_.d_q.data != nullptr) {
      store(call_.d_q, own(call_.d_q), d_q);
    }
  }

  void add_to_tables(double gradient, const ModValues& values) {
    for (const expr::TableTerm& term : call_.derivative.terms) {
      const double product = gradient * derivative(values, term.factor);
      const std::int64_t entry = values.exact[term.entry].i;
      if (term.partner < 0) {
        tables_[term.table][entry] += product;
        continue;
      }
      const expr::Table& partner = call_.forward.score_tables[term.partner];
      const expr::TableRow row = expr::row_at(partner, values.exact[term.partner_entry].i);
      for (std::int64_t d = 0; d < row.size; ++d) {
        tables_[term.table][entry * row.size + d] += product * signed_or_not(row[d]);
      }
    }
  }

  void note_score(Query query, double score) {
    if (bound_ != nullptr && std::abs(score) < bound_->exact_from) {
      largest_[query.head] = std::max(largest_[query.head], std::abs(score));
    }
  }

  const plan::Problem& problem_;
  const plan::Backward& call_;
  const BoundTerms* bound_;  // Null for the gradients themselves.
  expr::Graph rounding_;     // The mod's derivative, with each node rounded to its type.
  std::vector<std::size_t> comparisons_;  // Those of its nodes that can turn with the score.
  std::vector<double> sinks_;
  std::vector<double> largest_;
  std::vector<std::vector<double>> tables_;
};

}  // namespace

void run_backward(const plan::Problem& problem, const plan::Backward& call,
                  const Execution& execution) {
  plan::check_selection(problem, call.forward.selected);
  Pass(problem, call, nullptr).run(execution);
}

double bound_backward(const plan::Problem& problem, const plan::Backward& call,
                      const BoundTerms& terms) {
  return Pass(problem, call, &terms).run({});
}

}  // namespace flexattn::reference
