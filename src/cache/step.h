#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/pages.h"
#include "core/math.h"
#include "flexattn/ragged.h"

namespace flexattn::cache {

// Some of a request's new tokens, which lie in one page.
struct SlotRun {
  Span slots;
  std::int64_t request = 0;
  std::int64_t position = 0;  // Of the first.
};

// What attention and writes need to know of one group's step.
class StepTables {
 public:
  // Call it before the chains grow. Whether or not it throws, the last step's tables and the views
  // of them stay as they are.
  void make_room(std::span<const Growth> step, const PagePool& pool);
  // Call it after they have grown. It cannot fail.
  void fill(std::span<const Growth> step, const PagePool& pool);

  // Read-only views.
  RaggedBatch batch() const;
  Tensor slots() const;
  std::span<const std::int64_t> slot_list() const;

  // The step's slots, in ascending order.
  std::span<const SlotRun> runs() const { return runs_; }
  // Takes the request's tokens from `length` on out of `runs`, as the step ends.
  void shorten(std::int64_t request, std::int64_t length);
  bool is_reserved(std::int64_t slot) const;

  // Whether one of the requests, of which `likely` is tried first, holds `keys`, which count along
  // `pages`. Those may be any of its pages, in any order.
  bool is_held(std::int64_t likely, std::span<const std::int64_t> pages, Span keys) const;

 private:
  // A row of the page table.
  struct Filled {
    std::int64_t count = 0;  // Of its entries that are not -1.
    // The request's own slots begin here in the first of those, and end here in the last.
    std::int64_t first_slot = 0;
    std::int64_t last_end = 0;
  };

  bool holds(std::int64_t request, std::span<const std::int64_t> pages, Span keys) const;

  // Each is larger than a step needs. All but the page table are single rows.
  Tensor q_starts_;
  Tensor kv_lens_;
  Tensor first_positions_;
  Tensor skipped_pages_;
  Tensor slots_;
  Tensor page_table_;
  std::vector<Filled> filled_;
  std::vector<SlotRun> runs_;

  std::int64_t page_size_ = 1;
  std::int64_t requests_ = 0;
  std::int64_t tokens_ = 0;
  std::int64_t columns_ = 0;
};

}  // namespace flexattn::cache
