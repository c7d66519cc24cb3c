#include "reference/row.h"

#include <algorithm>
#include <cmath>

#include "core/scalar.h"
#include "plan/selection.h"

namespace flexattn::reference {
namespace {

using plan::Arguments;
using plan::Problem;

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
  if (problem.window > 0 && key >= request.kept.end &&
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

// Ascending.
std::vector<std::int64_t> selected_blocks(const Problem& problem, const Arguments& arguments,
                                          Query query) {
  std::vector<std::int64_t> blocks;
  if (problem.selection.given) {
    const plan::SelectedRow row(problem, arguments.selected, query.request,
                                query.head * problem.selection.heads / problem.heads, query.token);
    for (std::int64_t index = 0; index < problem.selection.count; ++index) {
      blocks.push_back(row[index]);
    }
  }
  std::ranges::sort(blocks);
  return blocks;
}

Row find_logits(const Problem& problem, const Arguments& arguments, const Head& head, Query query) {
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
  const std::vector<std::int64_t> selected = selected_blocks(problem, arguments, query);
  const plan::Dropout& dropout = arguments.dropout;
  const std::uint64_t salt = dropout.query_salt(position.b, position.h, position.q);
  std::vector<Logit> logits;
  for (std::int64_t column = 0; column < head.keys.cols(); ++column) {
    const std::int64_t key = head.numbers[column];
    if (problem.selection.given &&
        !std::ranges::binary_search(selected, key / problem.selection.block)) {
      continue;
    }
    position.kv = problem.key_position(request, key);
    const BlockKind block =
        batch_hides(problem, query, key) ? BlockKind::empty : block_at(problem.blocks(), position);
    if (block == BlockKind::full ||
        (block == BlockKind::partial && mask_mod(position, 0, {.i = 1}).i != 0)) {
      const double score = q.dot(head.keys.col(column)) * arguments.scale;
      logits.push_back({column, position.kv, score, score_mod(position, score, {.f = score}).f,
                        dropout.keeps(salt, position.kv) ? dropout.factor : 0});
    }
  }
  return {.position = position,
          .logits = std::move(logits),
          .out = Eigen::VectorXd::Zero(problem.v_dim)};
}

double max_keeping_nan(double a, double b) {
  return std::isnan(a) || std::isnan(b) ? kNan : std::max(a, b);
}

}  // namespace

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
  std::vector<std::int64_t> numbers;
  for (const Span keys : request.held_keys()) {
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      numbers.push_back(key);
    }
  }
  const auto load_keys = [&](const plan::Rows& rows, const plan::Rows& scales,
                             const cache::KeyOffsets& offsets, std::int64_t dim) {
    const int count = plan::count_offsets(problem, offsets, b, kv_head);
    Eigen::MatrixXd matrix(dim, std::ssize(numbers));
    for (std::int64_t column = 0; column < matrix.cols(); ++column) {
      const std::int64_t key = numbers[column];
      const double scale =
          scales.data != nullptr ? load_as<float>(problem.key_row(scales, b, kv_head, key), 0) : 1;
      matrix.col(column) = scale * load(rows, problem.key_row(rows, b, kv_head, key), dim);
      if (count == 0) {
        continue;
      }
      const plan::KeyPlace place = problem.key_place(b, key);
      const int mark = offsets.marks_of(problem.pages[place.page], kv_head)[place.slot];
      for (std::int64_t d = 0; mark > 0 && mark <= count && d < dim; ++d) {
        matrix(d, column) += offsets.offset(plan::last_page(problem, b), kv_head, mark)[d];
      }
    }
    return matrix;
  };
  return {numbers, load_keys(arguments.k, arguments.k_scales, arguments.k_offsets, problem.qk_dim),
          load_keys(arguments.v, arguments.v_scales, arguments.v_offsets, problem.v_dim)};
}

Row attend(const Problem& problem, const Arguments& arguments, const Head& head, Query query) {
  Row row = find_logits(problem, arguments, head, query);
  if (arguments.sinks.data != nullptr) {
    row.sink = load_double(arguments.sinks.row(0, query.head, 0), arguments.sinks.dtype, 0);
  }
  for (const Logit& logit : row.logits) {
    row.max_score = max_keeping_nan(row.max_score, logit.score);
  }
  row.shift = max_keeping_nan(row.max_score, row.sink);
  if (row.max_score != -kInfinity) {
    row.sum = std::exp(row.sink - row.shift);
    for (const Logit& logit : row.logits) {
      if (logit.score == -kInfinity) {
        continue;  // It hides the key, whatever the value holds.
      }
      // A weight that underflowed would turn an infinite value into NaN.
      const double weight = std::max(std::exp(logit.score - row.shift), 0x1p-800);
      row.sum += weight;
      if (logit.kept != 0) {
        row.out += weight * logit.kept * head.values.col(logit.column);
      }
    }
    row.out /= row.sum;
  }
  row.lse = row.shift + std::log(row.sum);
  return row;
}

}  // namespace flexattn::reference
