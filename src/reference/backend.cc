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

// One KV head of one request, with a column per key from its first_key on.
struct Head {
  Eigen::MatrixXd keys;
  Eigen::MatrixXd values;
};

struct Query {
  std::int64_t request;
  std::int64_t head;
  std::int64_t token;
};

Eigen::VectorXd load(const plan::Rows& rows, const std::byte* row, std::int64_t dim) {
  Eigen::VectorXd vector(dim);
  for (std::int64_t d = 0; d < dim; ++d) {
    vector[d] = load_double(row, rows.dtype, d * rows.dim_stride);
  }
  return vector;
}

Head load_head(const Problem& problem, const Arguments& arguments, std::int64_t b,
               std::int64_t kv_head) {
  const plan::Request& request = problem.requests[b];
  const auto load_keys = [&](const plan::Rows& rows, const plan::Rows& scales, std::int64_t dim) {
    Eigen::MatrixXd matrix(dim, request.kv_len - request.first_key);
    for (std::int64_t key = request.first_key; key < request.kv_len; ++key) {
      const double scale =
          scales.data != nullptr ? load_as<float>(problem.key_row(scales, b, kv_head, key), 0) : 1;
      matrix.col(key - request.first_key) =
          scale * load(rows, problem.key_row(rows, b, kv_head, key), dim);
    }
    return matrix;
  };
  return {load_keys(arguments.k, arguments.k_scales, problem.qk_dim),
          load_keys(arguments.v, arguments.v_scales, problem.v_dim)};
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

// Whether the batch's window or tree hides the key.
bool batch_hides(const Problem& problem, Query query, std::int64_t key) {
  const plan::Request& request = problem.requests[query.request];
  if (problem.window > 0 &&
      problem.query_position(request, query.token) - problem.key_position(request, key) >=
          problem.window) {
    return true;
  }
  if (!problem.trees || key < request.first_new_key()) {
    return false;
  }
  std::int64_t ancestor = query.token;
  while (ancestor > key - request.first_new_key()) {
    ancestor = problem.new_tokens[request.q_begin + ancestor].parent;
  }
  return ancestor != key - request.first_new_key();
}

struct Logit {
  std::int64_t column;
  double score;
};

std::vector<Logit> visible_logits(const Problem& problem, const Arguments& arguments,
                                  const Head& head, Query query) {
  Mod mask_mod(problem.mask_graph(), problem.mask_graph() != nullptr
                                         ? problem.mask_tables()
                                         : std::span<const expr::Table>());
  Mod score_mod(problem.score_graph(), arguments.score_tables);
  const plan::Request& request = problem.requests[query.request];
  const Eigen::VectorXd q =
      load(arguments.q, problem.query_row(arguments.q, query.request, query.head, query.token),
           problem.qk_dim);
  expr::Position position{.b = query.request,
                          .h = query.head + problem.head_offset,
                          .q = problem.query_position(request, query.token)};
  std::vector<Logit> logits;
  for (std::int64_t column = 0; column < head.keys.cols(); ++column) {
    const std::int64_t key = request.first_key + column;
    position.kv = problem.key_position(request, key);
    const BlockKind block =
        batch_hides(problem, query, key) ? BlockKind::empty : block_at(problem.blocks(), position);
    if (block == BlockKind::full ||
        (block == BlockKind::partial && mask_mod(position, 0, {.i = 1}).i != 0)) {
      const double score = q.dot(head.keys.col(column)) * arguments.scale;
      logits.push_back({column, score_mod(position, score, {.f = score}).f});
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
      out += weight * head.values.col(logit.column);
    }
    out /= sum;
    lse = shift + std::log(sum);
  }
  const auto store = [&](const plan::Rows& rows, std::int64_t d, double value) {
    if (rows.data != nullptr) {
      store_double(problem.query_row(rows, query.request, query.head, query.token), rows.dtype,
                   d * rows.dim_stride, value);
    }
  };
  for (std::int64_t d = 0; d < problem.v_dim; ++d) {
    store(arguments.out, d, out[d]);
  }
  store(arguments.lse, 0, lse);
  store(arguments.max_scores, 0, max_score == kInfinity ? kNan : max_score);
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
        const Head head = load_head(problem, arguments, b, kv_head);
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
