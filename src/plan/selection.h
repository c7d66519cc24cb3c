#pragma once

// The checks of a call's `selected`.

#include <cstdint>

#include "core/scalar.h"
#include "plan/checks.h"

namespace flexattn::plan {

// After the problem's heads are set. `keys` is as in Selection.
void describe_selection(const Tensor& q, const AttentionOptions& options, std::int64_t keys,
                        Problem& problem);

// A run's, whose sizes must be the plan's.
Rows bind_selection(const Problem& problem, const Dims& q_sizes, const Tensor& selected);

// The entries of one query, each checked as it is read.
class SelectedRow {
 public:
  // `head` counts the selection's own heads.
  SelectedRow(const Problem& problem, const Rows& selected, std::int64_t b, std::int64_t head,
              std::int64_t token)
      : problem_(problem), selected_(selected), b_(b), head_(head), token_(token) {}

  std::int64_t blocks() const { return blocks_; }

  // A block, or -1.
  std::int64_t operator[](std::int64_t index) const {
    const std::int64_t block = load_int(row_, selected_.dtype, index * selected_.dim_stride);
    if (block < -1 || block >= blocks_) [[unlikely]] {
      refuse(index, block);
    }
    return block;
  }

 private:
  [[noreturn]] void refuse(std::int64_t index, std::int64_t block) const;

  const Problem& problem_;
  const Rows& selected_;
  std::int64_t b_;
  std::int64_t head_;
  std::int64_t token_;
  const std::byte* row_ = problem_.query_row(selected_, b_, head_, token_);
  std::int64_t keys_ = problem_.ragged ? problem_.requests[b_].kv_len : problem_.selection.keys;
  std::int64_t blocks_ = ceil_div(keys_, problem_.selection.block);
};

// Reads every entry.
void check_selection(const Problem& problem, const Rows& selected);

}  // namespace flexattn::plan
