#include "cache/step.h"

#include <algorithm>
#include <cstring>

namespace flexattn::cache {
namespace {

// Keeps a matrix's entries where they are. New ones are -1.
void enlarge(Tensor& matrix, DType dtype, std::int64_t rows, std::int64_t columns) {
  const Dims old = matrix.defined() ? matrix.sizes() : Dims{0, 0};
  if (matrix.defined() && rows <= old[0] && columns <= old[1]) {
    return;
  }
  const Tensor larger = Tensor::empty(dtype, {rows > old[0] ? std::max(rows, 2 * old[0]) : old[0],
                                              columns > old[1] ? 2 * columns : old[1]});
  std::memset(larger.mutable_data(), 0xFF, larger.numel() * size_of(dtype));
  if (matrix.numel() > 0) {
    larger.slice(0, 0, old[0]).slice(1, 0, old[1]).copy_from(matrix);
  }
  matrix = larger;
}

Tensor view_of(const Tensor& matrix, const Dims& sizes, const Dims& strides = {}) {
  return {matrix.data(), matrix.dtype(), sizes, {.strides = strides, .owner = matrix.owner()}};
}

}  // namespace

void StepTables::make_room(std::span<const Growth> step, std::int64_t page_size) {
  std::int64_t tokens = 0;
  std::int64_t longest = 0;
  for (const Growth& growth : step) {
    tokens += growth.tokens;
    longest = std::max(longest, growth.chain->length + growth.tokens);
  }
  enlarge(q_starts_, DType::i64, 1, std::ssize(step) + 1);
  enlarge(kv_lens_, DType::i64, 1, std::ssize(step));
  enlarge(slots_, DType::i64, 1, tokens);
  enlarge(page_table_, DType::i32, std::ssize(step), ceil_div(longest, page_size));
  filled_.resize(page_table_.size(0));
}

void StepTables::fill(std::span<const Growth> step, const PagePool& pool) {
  auto* q_starts = q_starts_.data_as<std::int64_t>();
  auto* kv_lens = kv_lens_.data_as<std::int64_t>();
  auto* slots = slots_.data_as<std::int64_t>();
  auto* row = page_table_.data_as<std::int32_t>();
  requests_ = std::ssize(step);
  tokens_ = 0;
  columns_ = 0;
  q_starts[0] = 0;
  for (std::int64_t r = 0; r < requests_; ++r, row += page_table_.size(1)) {
    const Chain& chain = *step[r].chain;
    for (std::int64_t at = chain.length - step[r].tokens; at < chain.length; ++at) {
      slots[tokens_++] = pool.slot(chain, at);
    }
    q_starts[r + 1] = tokens_;
    kv_lens[r] = chain.length;
    std::fill(row + filled_[r].begin, row + filled_[r].end, -1);
    std::ranges::copy(chain.pages, row + chain.first);
    filled_[r] = {chain.first, chain.end()};
    columns_ = std::max(columns_, chain.end());
  }
}

RaggedBatch StepTables::batch() const {
  return {.q_starts = view_of(q_starts_, {requests_ + 1}),
          .kv_lens = view_of(kv_lens_, {requests_}),
          .page_table = view_of(page_table_, {requests_, columns_}, page_table_.strides())};
}

Tensor StepTables::slots() const { return view_of(slots_, {tokens_}); }

}  // namespace flexattn::cache
