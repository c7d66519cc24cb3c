#pragma once

// One query's attention in float64: what the forward and the backward pass share.

#include <Eigen/Core>
#include <cstdint>
#include <limits>
#include <vector>

#include "expr/evaluate.h"
#include "plan/problem.h"

namespace flexattn::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// One KV head of one request, with a column for each key that a query may see.
struct Head {
  std::vector<std::int64_t> numbers;
  Eigen::MatrixXd keys;
  Eigen::MatrixXd values;
};

struct Query {
  std::int64_t request;
  std::int64_t head;
  std::int64_t token;
};

// A visible key.
struct Logit {
  std::int64_t column;
  std::int64_t position;  // What mods see as `kv`.
  double scaled;          // q . k * scale
  double score;           // After the score mod.
  double kept;            // What dropout multiplies its weight by.
};

struct Row {
  expr::Position position;  // But for `kv`.
  std::vector<Logit> logits;
  double max_score = -kInfinity;
  double sink = -kInfinity;
  double lse = -kInfinity;
  // A logit's weight is exp(score - shift) / sum. Beside a huge shift, `lse` has lost the sum.
  double shift = -kInfinity;
  double sum = 1;
  Eigen::VectorXd out;
};

Eigen::VectorXd load(const plan::Rows& rows, const std::byte* row, std::int64_t dim);
Head load_head(const plan::Problem& problem, const plan::Arguments& arguments, std::int64_t b,
               std::int64_t kv_head);
Row attend(const plan::Problem& problem, const plan::Arguments& arguments, const Head& head,
           Query query);

}  // namespace flexattn::reference
