#include "reference/backend.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/scalar.h"
#include "core/threads.h"
#include "expr/evaluate.h"

namespace flexattn::reference {
namespace {

using plan::Arguments;
using plan::Problem;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// One KV head of one request, with a column per key.
struct Head {
  Eigen::MatrixXd keys;
  Eigen::MatrixXd values;
};

struct Query {
  std::int64_t request;
  std::int64_t head;
  std::int64_t token;
};

// `count` tokens from `first` on, as columns.
Eigen::MatrixXd load(const plan::Rows& rows, Query first, std::int64_t count, std::int64_t dim) {
  Eigen::MatrixXd matrix(dim, count);
  for (std::int64_t token = 0; token < count; ++token) {
    const std::byte* row = rows.row(first.request, first.head, first.token + token);
    for (std::int64_t d = 0; d < dim; ++d) {
      matrix(d, token) = load_double(row, rows.dtype, d * rows.dim_stride);
    }
  }
  return matrix;
}

void store(const plan::Rows& rows, Query query, std::int64_t d, double value) {
  if (rows.data != nullptr) {
    store_double(rows.row(query.request, query.head, query.token), rows.dtype, d * rows.dim_stride,
                 value);
  }
}

class Mod {
 public:
  Mod(const expr::Graph* graph, std::span<const expr::Table> tables)
      : graph_(graph), tables_(tables), values_(graph != nullptr ? graph->nodes.size() : 0) {}

  // `otherwise` is the result if there is no mod.
  expr::Value operator()(const expr::Position& position, double score, expr::Value otherwise) {
    if (graph_ == nullptr) {
      return otherwise;
    }
    expr::evaluate(*graph_, tables_, position, score, values_);
    if (values_[graph_->fault].i != 0) {
      expr::throw_fault(*graph_, tables_, position, score);
    }
    return values_[graph_->result];
  }

 private:
  const expr::Graph* graph_;
  std::span<const expr::Table> tables_;
  std::vector<expr::Value> values_;
};

BlockKind block_at(const mask::BlockMaskData* blocks, const expr::Position& position) {
  if (blocks == nullptr) {
    return BlockKind::partial;
  }
  const std::int64_t column = position.kv / blocks->kv_block;
  const auto runs = blocks->row(position.b, position.h, position.q / blocks->q_block);
  const auto run = std::ranges::upper_bound(runs, column, {}, &mask::Run::end);
  if (run == runs.end() || column < run->begin) {
    return BlockKind::empty;
  }
  return run->full ? BlockKind::full : BlockKind::partial;
}

struct Logit {
  std::int64_t key;
  double score;
};

std::vector<Logit> visible_logits(const Problem& problem, const Arguments& arguments,
                                  const Head& head, Query query) {
  Mod mask_mod(problem.mask_graph(), problem.mask_graph() != nullptr
                                         ? problem.mask_tables()
                                         : std::span<const expr::Table>());
  Mod score_mod(problem.score_graph(), arguments.score_tables);
  const Eigen::VectorXd q = load(arguments.q, query, 1, problem.qk_dim);
  expr::Position position{.b = query.request,
                          .h = query.head + problem.head_offset,
                          .q = query.token + problem.requests[query.request].q_position};
  std::vector<Logit> logits;
  for (std::int64_t key = 0; key < head.keys.cols(); ++key) {
    position.kv = key + problem.kv_offset;
    const BlockKind block = block_at(problem.blocks(), position);
    if (block == BlockKind::full ||
        (block == BlockKind::partial && mask_mod(position, 0, {.i = 1}).i != 0)) {
      const double score = q.dot(head.keys.col(key)) * arguments.scale;
      logits.push_back({key, score_mod(position, score, {.f = score}).f});
    }
  }
  return logits;
}

double max_keeping_nan(double a, double b) {
  return std::isnan(a) || std::isnan(b) ? kNan : std::max(a, b);
}

void attend(const Problem& problem, const Arguments& arguments, const Head& head, Query query) {
  const std::vector<Logit> logits = visible_logits(problem, arguments, head, query);
  const double sink =
      arguments.sinks.data != nullptr
          ? load_double(arguments.sinks.row(0, query.head, 0), arguments.sinks.dtype, 0)
          : -kInfinity;
  double max_score = -kInfinity;
  for (const Logit& logit : logits) {
    max_score = max_keeping_nan(max_score, logit.score);
  }
  Eigen::VectorXd out = Eigen::VectorXd::Zero(problem.v_dim);
  double lse = sink;
  if (max_score != -kInfinity) {
    const double shift = max_keeping_nan(max_score, sink);
    double sum = std::exp(sink - shift);
    for (const Logit& logit : logits) {
      const double weight = std::exp(logit.score - shift);
      sum += weight;
      out += weight * head.values.col(logit.key);
    }
    out /= sum;
    lse = shift + std::log(sum);
  }
  for (std::int64_t d = 0; d < problem.v_dim; ++d) {
    store(arguments.out, query, d, out[d]);
  }
  store(arguments.lse, query, 0, lse);
  store(arguments.max_scores, query, 0, max_score == kInfinity ? kNan : max_score);
}

class Executor final : public plan::Executor {
 public:
  void prepare(const Problem& problem, const Execution& execution) override {
    problem_ = &problem;
    pool_ = execution.pool;
    threads_ = thread_count(execution);
  }

  std::size_t workspace_bytes() const override { return 0; }

  void run(const Arguments& arguments, std::byte* /*workspace*/) const override {
    const Problem& problem = *problem_;
    for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
      const plan::Request& request = problem.requests[b];
      for (std::int64_t kv_head = 0; kv_head < problem.kv_heads && request.q_len > 0; ++kv_head) {
        const Head head{load(arguments.k, {b, kv_head, 0}, request.kv_len, problem.qk_dim),
                        load(arguments.v, {b, kv_head, 0}, request.kv_len, problem.v_dim)};
        parallel_for(pool_, threads_, problem.group() * request.q_len, [&](std::int64_t row, int) {
          attend(problem, arguments, head,
                 {b, kv_head * problem.group() + row / request.q_len, row % request.q_len});
        });
      }
    }
  }

  std::string explain() const override { return "kernels: float64, row by row\n"; }

 private:
  const Problem* problem_ = nullptr;
  ThreadPool* pool_ = nullptr;
  int threads_ = 1;
};

}  // namespace

const plan::BackendEntry& backend() {
  static constexpr plan::BackendEntry kEntry{
      .backend = Backend::reference,
      .info = [] { return BackendInfo{Backend::reference, true, "float64, for checks"}; },
      .declines = [](const Problem& problem, bool asked) -> const char* {
        if (problem.device.type != DeviceType::cpu) {
          return "the tensors are not on the host";
        }
        return asked ? nullptr : "it runs only when asked for";
      },
      .make_executor = []() -> std::unique_ptr<plan::Executor> {
        return std::make_unique<Executor>();
      }};
  return kEntry;
}

}  // namespace flexattn::reference
