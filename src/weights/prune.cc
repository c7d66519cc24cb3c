#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "core/check.h"
#include "core/math.h"
#include "core/operands.h"
#include "core/scalar.h"
#include "flexattn/linear.h"

namespace flexattn {
namespace {

// The blocks of a row-major matrix, numbered in row-major order.
class Grid {
 public:
  Grid(const Tensor& matrix, const PruneOptions& options)
      : matrix_(matrix),
        height_(std::min(options.block_rows, matrix.size(0))),
        width_(std::min(options.block_columns, matrix.size(1))),
        across_(ceil_div(matrix.size(1), width_)) {}

  std::int64_t blocks() const { return ceil_div(matrix_.size(0), height_) * across_; }

  // NaN counts as infinity, so that pruning does not hide it.
  double mean_square(std::int64_t block) const {
    double sum = 0;
    double count = 0;
    each_row(block, [&](Span elements) {
      for (std::int64_t at = elements.begin; at < elements.end; ++at) {
        const double value = load_double(matrix_.data(), matrix_.dtype(), at);
        sum += value * value;
      }
      count += static_cast<double>(elements.size());
    });
    return std::isnan(sum) ? std::numeric_limits<double>::infinity() : sum / count;
  }

  void clear(std::int64_t block) const {
    auto* data = static_cast<std::byte*>(matrix_.mutable_data());
    const std::size_t bytes = size_of(matrix_.dtype());
    each_row(block, [&](Span elements) {
      std::memset(data + elements.begin * bytes, 0, elements.size() * bytes);
    });
  }

 private:
  template <class Visit>
  void each_row(std::int64_t block, const Visit& visit) const {
    const std::int64_t top = block / across_ * height_;
    const std::int64_t left = block % across_ * width_;
    const Span columns{left, std::min(left + width_, matrix_.size(1))};
    for (std::int64_t row = top; row < std::min(top + height_, matrix_.size(0)); ++row) {
      visit(columns.shifted(row * matrix_.size(1)));
    }
  }

  const Tensor& matrix_;
  std::int64_t height_;
  std::int64_t width_;
  std::int64_t across_;
};

}  // namespace

Tensor prune_blocks(const Tensor& weight, const PruneOptions& options) {
  return guarded([&] {
    check_rank({"the weight", weight}, 2, "[out_features, in_features]");
    check_floats({"the weight", weight}, weight.sizes());
    require(options.sparsity >= 0 && options.sparsity <= 100,
            "the sparsity is a percentage from 0 to 100, but is ", options.sparsity);
    require(options.block_rows > 0 && options.block_columns > 0,
            "block sizes must be positive, but are ", options.block_rows, " x ",
            options.block_columns);
    Tensor pruned = weight.to(weight.dtype());
    if (pruned.numel() == 0) {
      return pruned;
    }

    const Grid grid(pruned, options);
    std::vector<std::pair<double, std::int64_t>> ranked(grid.blocks());
    for (std::int64_t block = 0; block < grid.blocks(); ++block) {
      ranked[block] = {grid.mean_square(block), block};
    }
    const auto cut =
        ranked.begin() + std::llround(options.sparsity * static_cast<double>(grid.blocks()) / 100);
    std::ranges::nth_element(ranked, cut);
    std::for_each(ranked.begin(), cut, [&](const auto& entry) { grid.clear(entry.second); });
    return pruned;
  });
}

}  // namespace flexattn
