#include "plan/page_table.h"

#include "core/check.h"
#include "core/scalar.h"

namespace flexattn::plan {

PageTable::PageTable(const RaggedBatch& batch, std::int64_t requests, std::int64_t pages,
                     std::int64_t page_size)
    : batch_(batch), pages_(pages), page_size_(page_size) {
  const Tensor& table = batch.page_table;
  check_rank({"page_table", table}, 2, "[requests, pages]");
  require(table.size(0) == requests, "page_table has sizes ", table.sizes(), ", but there are ",
          requests, " requests");
  check_on_host({"page_table", table});
  require(is_integer(table.dtype()), "page_table must hold integers, not ", table.dtype());
  if (batch.first_positions.defined()) {
    first_positions_.emplace(Named{"first_positions", batch.first_positions}, requests);
  }
  if (batch.skipped_pages.defined()) {
    const Integers& skipped =
        skipped_pages_.emplace(Named{"skipped_pages", batch.skipped_pages}, requests);
    for (std::int64_t b = 0; b < requests; ++b) {
      require(skipped[b] >= 0 && skipped[b] <= kMaxLength, "skipped_pages[", b, "] is ", skipped[b],
              ", outside [0, ", kMaxLength, "]");
    }
  }
}

std::int64_t PageTable::page(std::int64_t request, std::int64_t number) const {
  std::int64_t column = number;
  if (first_positions_ || skipped_pages_) {
    const std::int64_t start = first_positions_ ? (*first_positions_)[request] : 0;
    const std::int64_t kept = batch_.first_tokens > 0
                                  ? ceil_div(start + batch_.first_tokens, page_size_)
                                  : start / page_size_;
    const std::int64_t skipped = skipped_pages_ && number >= kept ? (*skipped_pages_)[request] : 0;
    require(skipped == 0 || number >= kept + skipped, "skipped_pages[", request, "] is ", skipped,
            ", but the keys from ", number * page_size_, " on are needed");
    column -= start / page_size_ + skipped;
  }
  const Tensor& table = batch_.page_table;
  if (column < 0 || column >= table.sizes()[1]) {
    fail(
        ErrorCode::invalid_argument, "kv_lens[", request, "] is ",
        Integers({"kv_lens", batch_.kv_lens}, table.size(0))[request],
        ", but page_table has room for ", table.size(1), " pages of ", page_size_,
        batch_.window && !skipped_pages_ ? " (a KvCache's table goes with its skipped_pages)" : "");
  }
  const std::int64_t entry = load_int(table.data(), table.dtype(),
                                      request * table.strides()[0] + column * table.strides()[1]);
  require(entry >= 0 && entry < pages_, "page_table[", request, ", ", column, "] is ", entry,
          ", outside [0, ", pages_, ")");
  return entry;
}

}  // namespace flexattn::plan
