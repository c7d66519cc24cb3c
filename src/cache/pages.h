#pragma once

// Who holds which page of one group of layers.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/storage.h"
#include "core/math.h"

namespace flexattn::cache {

// One sequence's pages in one group. A page's number is the position of its first slot over the
// page size.
struct Chain {
  std::int64_t start = 0;   // The position of the first token.
  std::int64_t length = 0;  // The position after the last, which the last of `pages` holds.
  std::int64_t first = 0;   // The number of the page with `start`.
  // The numbers of those that have left the window. They follow the pages that the group keeps.
  Span freed;
  std::vector<std::int32_t> pages;           // The others.
  std::shared_ptr<SequenceOffsets> offsets;  // If the cache centers keys.

  std::int64_t end() const { return first + freed.size() + std::ssize(pages); }
  std::int64_t index_of(std::int64_t number) const {
    return number - first - (number >= freed.end ? freed.size() : 0);
  }
  std::int64_t number_at(std::int64_t index) const {
    return first + index + (first + index >= freed.begin ? freed.size() : 0);
  }
};

// One request of a step.
struct Growth {
  Chain* chain = nullptr;
  std::int64_t tokens = 0;
};

// After the constructor only `make_room` can throw. So a caller first counts the pages and makes
// room in every group, and only then changes any.
class PagePool {
 public:
  PagePool(Storage& storage, int group);

  std::int64_t page_size() const { return page_size_; }
  std::int64_t free_pages() const { return free_count_; }
  Span freed_tokens(const Chain& chain) const {
    return {chain.freed.begin * page_size_, chain.freed.end * page_size_};
  }
  std::int64_t first_held(const Chain& chain) const {
    return chain.freed.empty() ? chain.start : freed_tokens(chain).end;
  }
  // Whether it holds all that a token after its first `length` would see.
  bool can_go_on(const Chain& chain, std::int64_t length) const;
  // The tokens of one of its pages.
  Span tokens_at(const Chain& chain, std::int64_t index) const;
  // How many pages it would hold at that length, if none were freed but those that are.
  std::int64_t pages_for(const Chain& chain, std::int64_t length) const;
  // How many it will hold after `grow`.
  std::int64_t pages_after(const Growth& growth) const;
  // The first key that a query at `position` sees.
  std::int64_t window_start(std::int64_t position) const;
  std::int64_t slot(const Chain& chain, std::int64_t position) const;

  // By how much `grow` would lower `free_pages`.
  std::int64_t pages_needed(std::span<const Growth> step);
  void make_room(std::span<const Growth> step) const;
  void grow(std::span<const Growth> step);
  // Takes the pages that a chain, which has the room, lacks for this length.
  void lengthen(Chain& chain, std::int64_t length);

  // Makes `copy`, which has the room, one more holder of the first `length` tokens of `chain`.
  void share(const Chain& chain, std::int64_t length, Chain& copy);
  // To 0, or to no less than its start.
  void truncate(Chain& chain, std::int64_t length);
  // For a chain without pages.
  void start_at(Chain& chain, std::int64_t position) const;
  void trim();

  // How many of the pages with these tokens have another holder.
  std::int64_t shared_pages(const Chain& chain, Span tokens) const;
  // Replaces those pages by copies, so that the tokens can be overwritten, and gives all of them
  // the chain's offsets.
  void unshare(Chain& chain, Span tokens);

 private:
  std::span<const std::int32_t> expired(const Chain& chain) const;
  // The part of the last page that `growth` writes to, if that page exists already.
  Span overwritten(const Growth& growth) const;
  // Indices into `chain.pages`.
  Span pages_with(const Chain& chain, Span tokens) const;
  int emptiest_zone() const;
  int zone_for_next(const Chain& chain) const;
  // From that zone, if it has any.
  std::int32_t take(int zone);
  // Gives one of the chain's pages its offsets.
  void claim(const Chain& chain, std::int64_t index);
  void drop(std::int32_t page);

  Storage& storage_;
  int group_;
  std::int64_t page_size_;
  std::optional<std::int64_t> window_;
  std::int64_t first_tokens_;
  Placement placement_;
  // A stack for each zone, so that memory that has been touched is used again first.
  std::vector<std::vector<std::int32_t>> free_;
  std::int64_t free_count_;
  std::vector<std::int32_t> holders_;
  // How many of its holders a step would take from each page. All zero between calls.
  std::vector<std::int32_t> leaving_;
};

}  // namespace flexattn::cache
