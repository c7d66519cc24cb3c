#include "cache/pages.h"

#include <algorithm>

namespace flexattn::cache {

PagePool::PagePool(Storage& storage, int group)
    : storage_(storage),
      group_(group),
      page_size_(storage.options().page_size),
      window_(storage.options().groups[group].window),
      first_tokens_(storage.options().groups[group].first_tokens),
      placement_(storage.placement(group)),
      free_(placement_.zones()),
      free_count_(placement_.pages),
      holders_(placement_.pages),
      leaving_(placement_.pages) {
  for (std::vector<std::int32_t>& zone : free_) {
    zone.reserve(ceil_div(placement_.pages, placement_.zones()));
  }
  for (auto page = static_cast<std::int32_t>(placement_.pages); page-- > 0;) {
    free_[placement_.zone_of(page)].push_back(page);
  }
}

std::int64_t PagePool::window_start(std::int64_t position) const {
  return window_ ? std::max<std::int64_t>(position - *window_ + 1, 0) : 0;
}

std::int64_t PagePool::slot(const Chain& chain, std::int64_t position) const {
  return chain.pages[chain.index_of(position / page_size_)] * page_size_ + position % page_size_;
}

bool PagePool::can_go_on(const Chain& chain, std::int64_t length) const {
  const Span gone = freed_tokens(chain);
  return gone.empty() || length <= std::max(gone.begin, chain.start) ||
         window_start(length) >= gone.end;
}

Span PagePool::tokens_at(const Chain& chain, std::int64_t index) const {
  return Span{0, page_size_}
      .shifted(chain.number_at(index) * page_size_)
      .intersect({chain.start, chain.length});
}

std::int64_t PagePool::pages_for(const Chain& chain, std::int64_t length) const {
  if (length <= chain.start) {
    return 0;
  }
  const std::int64_t end = ceil_div(length, page_size_);
  return end - chain.first - (end > chain.freed.begin ? chain.freed.size() : 0);
}

std::int64_t PagePool::pages_after(const Growth& growth) const {
  return pages_for(*growth.chain, growth.chain->length + growth.tokens) -
         std::ssize(expired(*growth.chain));
}

std::int64_t PagePool::pages_needed(std::span<const Growth> step) {
  std::int64_t needed = 0;
  for (const Growth& growth : step) {
    for (const std::int32_t page : expired(*growth.chain)) {
      needed -= ++leaving_[page] == holders_[page] ? 1 : 0;
    }
  }
  for (const Growth& growth : step) {
    const Chain& chain = *growth.chain;
    needed += pages_for(chain, chain.length + growth.tokens) - std::ssize(chain.pages);
    // A page's last holder writes in place.
    if (!overwritten(growth).empty() &&
        holders_[chain.pages.back()] - leaving_[chain.pages.back()] > 1) {
      ++leaving_[chain.pages.back()];
      ++needed;
    }
  }
  for (const Growth& growth : step) {
    for (const std::int32_t page : expired(*growth.chain)) {
      leaving_[page] = 0;
    }
    if (!growth.chain->pages.empty()) {
      leaving_[growth.chain->pages.back()] = 0;
    }
  }
  return needed;
}

void PagePool::make_room(std::span<const Growth> step) const {
  for (const Growth& growth : step) {
    const auto count = static_cast<std::size_t>(pages_after(growth));
    if (count > growth.chain->pages.capacity()) {
      growth.chain->pages.reserve(2 * count);
    }
  }
}

void PagePool::grow(std::span<const Growth> step) {
  // Every page is freed before any is taken, as `pages_needed` assumes.
  for (const auto& [chain, tokens] : step) {
    const std::span<const std::int32_t> gone = expired(*chain);
    for (const std::int32_t page : gone) {
      drop(page);
    }
    const auto first = chain->pages.begin() + (gone.data() - chain->pages.data());
    chain->freed.end += std::ssize(gone);
    chain->pages.erase(first, first + std::ssize(gone));
  }
  for (const Growth& growth : step) {
    Chain& chain = *growth.chain;
    unshare(chain, overwritten(growth));
    lengthen(chain, chain.length + growth.tokens);
  }
}

void PagePool::lengthen(Chain& chain, std::int64_t length) {
  chain.length = length;
  while (std::ssize(chain.pages) < pages_for(chain, length)) {
    chain.pages.push_back(take(zone_for_next(chain)));
    claim(chain, std::ssize(chain.pages) - 1);
  }
}

void PagePool::share(const Chain& chain, std::int64_t length, Chain& copy) {
  start_at(copy, length > 0 ? chain.start : 0);
  copy.length = length;
  copy.pages.assign(chain.pages.begin(), chain.pages.begin() + pages_for(chain, length));
  if (length > std::max(freed_tokens(chain).begin, chain.start)) {
    copy.freed = chain.freed;
  }
  for (const std::int32_t page : copy.pages) {
    ++holders_[page];
  }
}

void PagePool::truncate(Chain& chain, std::int64_t length) {
  while (std::ssize(chain.pages) > pages_for(chain, length)) {
    drop(chain.pages.back());
    chain.pages.pop_back();
  }
  if (length <= std::max(freed_tokens(chain).begin, chain.start)) {
    chain.freed.end = chain.freed.begin;
  }
  chain.length = length;
  if (length == 0) {
    start_at(chain, 0);
  }
}

void PagePool::start_at(Chain& chain, std::int64_t position) const {
  chain.start = chain.length = position;
  chain.first = position / page_size_;
  const std::int64_t kept =
      first_tokens_ > 0 ? ceil_div(position + first_tokens_, page_size_) : chain.first;
  chain.freed = {kept, kept};
}

void PagePool::trim() {
  const auto is_free = [](std::int32_t holders) { return holders == 0; };
  for (auto end = holders_.begin(); end != holders_.end();) {
    const auto begin = std::find_if(end, holders_.end(), is_free);
    end = std::find_if_not(begin, holders_.end(), is_free);
    storage_.give_back(group_, {begin - holders_.begin(), end - holders_.begin()});
  }
}

std::int64_t PagePool::shared_pages(const Chain& chain, Span tokens) const {
  const Span range = pages_with(chain, tokens);
  return std::count_if(chain.pages.begin() + range.begin, chain.pages.begin() + range.end,
                       [&](std::int32_t page) { return holders_[page] > 1; });
}

void PagePool::unshare(Chain& chain, Span tokens) {
  const Span range = pages_with(chain, tokens);
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    std::int32_t& page = chain.pages[i];
    if (holders_[page] > 1) {
      const std::int32_t copy = take(placement_.zone_of(page));
      const Span held = tokens_at(chain, i);
      storage_.copy(group_, page * page_size_ + held.begin % page_size_,
                    copy * page_size_ + held.begin % page_size_, held.size());
      drop(page);
      page = copy;
    }
    claim(chain, i);
  }
}

std::span<const std::int32_t> PagePool::expired(const Chain& chain) const {
  const std::int64_t count = window_start(chain.length) / page_size_ - chain.freed.end;
  return std::span(chain.pages)
      .subspan(count > 0 ? chain.freed.begin - chain.first : 0, std::max<std::int64_t>(count, 0));
}

Span PagePool::overwritten(const Growth& growth) const {
  const Chain& chain = *growth.chain;
  return {chain.length, std::min(chain.length + growth.tokens, chain.end() * page_size_)};
}

Span PagePool::pages_with(const Chain& chain, Span tokens) const {
  if (tokens.empty()) {
    return {};
  }
  return {chain.index_of(tokens.begin / page_size_),
          chain.index_of((tokens.end - 1) / page_size_) + 1};
}

int PagePool::emptiest_zone() const {
  const auto size = [](const std::vector<std::int32_t>& zone) { return zone.size(); };
  return static_cast<int>(std::ranges::max_element(free_, {}, size) - free_.begin());
}

// A thread reads many keys in a row, so a sequence stays in one zone for a stretch of them.
int PagePool::zone_for_next(const Chain& chain) const {
  constexpr std::int64_t kStretch = 8192;
  const bool moves_on = chain.pages.empty() || chain.end() * page_size_ % kStretch < page_size_;
  return moves_on ? emptiest_zone() : placement_.zone_of(chain.pages.back());
}

std::int32_t PagePool::take(int zone) {
  std::vector<std::int32_t>& stack = free_[free_[zone].empty() ? emptiest_zone() : zone];
  const std::int32_t page = stack.back();
  stack.pop_back();
  --free_count_;
  holders_[page] = 1;
  return page;
}

void PagePool::claim(const Chain& chain, std::int64_t index) {
  if (storage_.centers_keys()) {
    storage_.offsets_of(group_, chain.pages[index]) = {
        chain.offsets, chain.number_at(index) * page_size_, chain.start};
  }
}

void PagePool::drop(std::int32_t page) {
  if (--holders_[page] == 0) {
    free_[placement_.zone_of(page)].push_back(page);
    ++free_count_;
    if (storage_.centers_keys()) {
      storage_.offsets_of(group_, page) = {};
    }
  }
}

}  // namespace flexattn::cache
