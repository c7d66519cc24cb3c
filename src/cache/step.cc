#include "cache/step.h"

#include <algorithm>
#include <cstring>
#include <numeric>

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

std::int64_t first_slot(const SlotRun& run) { return run.slots.begin; }

}  // namespace

void StepTables::make_room(std::span<const Growth> step, const PagePool& pool) {
  std::int64_t tokens = 0;
  std::int64_t longest = 0;
  for (const Growth& growth : step) {
    tokens += growth.tokens;
    longest = std::max(longest, pool.pages_after(growth));
  }
  enlarge(q_starts_, DType::i64, 1, std::ssize(step) + 1);
  for (Tensor* row : {&kv_lens_, &first_positions_, &skipped_pages_}) {
    enlarge(*row, DType::i64, 1, std::ssize(step));
  }
  enlarge(slots_, DType::i64, 1, tokens);
  enlarge(page_table_, DType::i32, std::ssize(step), longest);
  filled_.resize(page_table_.size(0));
  const std::size_t most_runs = tokens / pool.page_size() + 2 * step.size();
  if (most_runs > runs_.capacity()) {
    runs_.reserve(2 * most_runs);
  }
}

void StepTables::fill(std::span<const Growth> step, const PagePool& pool) {
  auto* q_starts = q_starts_.data_as<std::int64_t>();
  auto* kv_lens = kv_lens_.data_as<std::int64_t>();
  auto* first_positions = first_positions_.data_as<std::int64_t>();
  auto* skipped_pages = skipped_pages_.data_as<std::int64_t>();
  auto* slots = slots_.data_as<std::int64_t>();
  auto* row = page_table_.data_as<std::int32_t>();
  runs_.clear();
  page_size_ = pool.page_size();
  requests_ = std::ssize(step);
  tokens_ = 0;
  columns_ = 0;
  q_starts[0] = 0;
  for (std::int64_t r = 0; r < requests_; ++r, row += page_table_.size(1)) {
    const Chain& chain = *step[r].chain;
    for (std::int64_t at = chain.length - step[r].tokens; at < chain.length;) {
      const std::int64_t first = pool.slot(chain, at);
      const std::int64_t count = std::min(chain.length - at, page_size_ - at % page_size_);
      runs_.push_back({{first, first + count}, r, at});
      std::iota(slots + tokens_, slots + tokens_ + count, first);
      tokens_ += count;
      at += count;
    }
    q_starts[r + 1] = tokens_;
    kv_lens[r] = chain.length;
    first_positions[r] = chain.start;
    skipped_pages[r] = chain.freed.size();
    std::fill_n(row, filled_[r].count, -1);
    std::ranges::copy(chain.pages, row);
    filled_[r] = {std::ssize(chain.pages), pool.tokens_at(chain, 0).begin % page_size_,
                  (chain.length - 1) % page_size_ + 1};
    columns_ = std::max(columns_, filled_[r].count);
  }
  std::ranges::sort(runs_, {}, first_slot);
}

RaggedBatch StepTables::batch() const {
  const auto unless_zeros = [&](const Tensor& row) {
    const std::span entries(row.data_as<const std::int64_t>(), requests_);
    return std::ranges::count(entries, 0) < requests_ ? view_of(row, {requests_}) : Tensor();
  };
  return {.q_starts = view_of(q_starts_, {requests_ + 1}),
          .kv_lens = view_of(kv_lens_, {requests_}),
          .page_table = view_of(page_table_, {requests_, columns_}, page_table_.strides()),
          .first_positions = unless_zeros(first_positions_),
          .skipped_pages = unless_zeros(skipped_pages_)};
}

Tensor StepTables::slots() const { return view_of(slots_, {tokens_}); }

std::span<const std::int64_t> StepTables::slot_list() const {
  return {slots_.data_as<const std::int64_t>(), static_cast<std::size_t>(tokens_)};
}

void StepTables::shorten(std::int64_t request, std::int64_t length) {
  for (SlotRun& run : runs_) {
    if (run.request == request) {
      run.slots.end =
          run.slots.begin + std::clamp<std::int64_t>(length - run.position, 0, run.slots.size());
    }
  }
}

bool StepTables::is_reserved(std::int64_t slot) const {
  const auto after = std::ranges::upper_bound(runs_, slot, {}, first_slot);
  return after != runs_.begin() && slot < std::prev(after)->slots.end;
}

bool StepTables::is_held(std::int64_t likely, std::span<const std::int64_t> pages,
                         Span keys) const {
  for (std::int64_t i = 0; i < requests_; ++i) {
    if (holds((likely + i) % requests_, pages, keys)) {
      return true;
    }
  }
  return false;
}

bool StepTables::holds(std::int64_t request, std::span<const std::int64_t> pages, Span keys) const {
  const auto* row = page_table_.data_as<const std::int32_t>() + request * page_table_.stride(0);
  const Filled& held = filled_[request];
  // Pages in their own order need no search.
  std::int64_t column = 0;
  for (const std::int64_t page : pages) {
    if (column == held.count || row[column] != page) {
      column = std::find(row, row + held.count, page) - row;
    }
    const Span own{column == 0 ? held.first_slot : 0,
                   column == held.count - 1 ? held.last_end : page_size_};
    if (column == held.count || !own.contains(keys.intersect({0, page_size_}))) {
      return false;
    }
    ++column;
    keys = keys.shifted(-page_size_);
  }
  return true;
}

}  // namespace flexattn::cache
