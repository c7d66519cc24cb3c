#include "cache/pages.h"

#include <algorithm>

namespace flexattn::cache {

PagePool::PagePool(Storage& storage, int group)
    : storage_(storage),
      group_(group),
      page_size_(storage.options().page_size),
      window_(storage.options().groups[group].window),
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
  return chain.pages[position / page_size_ - chain.first] * page_size_ + position % page_size_;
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
    needed += ceil_div(chain.length + growth.tokens, page_size_) - chain.end();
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
  for (const auto& [chain, tokens] : step) {
    const auto count = static_cast<std::size_t>(ceil_div(chain->length + tokens, page_size_) -
                                                chain->first - std::ssize(expired(*chain)));
    if (count > chain->pages.capacity()) {
      chain->pages.reserve(2 * count);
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
    chain->first += std::ssize(gone);
    chain->pages.erase(chain->pages.begin(), chain->pages.begin() + std::ssize(gone));
  }
  for (const Growth& growth : step) {
    Chain& chain = *growth.chain;
    unshare(chain, overwritten(growth));
    lengthen(chain, chain.length + growth.tokens);
  }
}

void PagePool::lengthen(Chain& chain, std::int64_t length) {
  chain.length = length;
  while (chain.end() * page_size_ < length) {
    chain.pages.push_back(take(zone_for_next(chain)));
    claim(chain.pages.back(), {chain.offsets, (chain.end() - 1) * page_size_});
  }
}

void PagePool::share(const Chain& chain, std::int64_t length, Chain& copy) {
  copy.length = length;
  copy.first = length > 0 ? chain.first : 0;
  copy.pages.assign(chain.pages.begin(),
                    chain.pages.begin() + (ceil_div(length, page_size_) - copy.first));
  for (const std::int32_t page : copy.pages) {
    ++holders_[page];
  }
}

void PagePool::truncate(Chain& chain, std::int64_t length) {
  chain.length = length;
  chain.first = length > 0 ? chain.first : 0;
  while (chain.end() > ceil_div(length, page_size_)) {
    drop(chain.pages.back());
    chain.pages.pop_back();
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
      storage_.copy(group_, page * page_size_, copy * page_size_,
                    std::min(page_size_, chain.length - (chain.first + i) * page_size_));
      drop(page);
      page = copy;
    }
    claim(page, {chain.offsets, (chain.first + i) * page_size_});
  }
}

std::span<const std::int32_t> PagePool::expired(const Chain& chain) const {
  return std::span(chain.pages).first(window_start(chain.length) / page_size_ - chain.first);
}

Span PagePool::overwritten(const Growth& growth) const {
  const Chain& chain = *growth.chain;
  return {chain.length, std::min(chain.length + growth.tokens, chain.end() * page_size_)};
}

Span PagePool::pages_with(const Chain& chain, Span tokens) const {
  if (tokens.empty()) {
    return {};
  }
  return Span{tokens.begin / page_size_, ceil_div(tokens.end, page_size_)}.shifted(-chain.first);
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

void PagePool::claim(std::int32_t page, PageOffsets offsets) {
  if (storage_.centers_keys()) {
    storage_.offsets_of(group_, page) = std::move(offsets);
  }
}

void PagePool::drop(std::int32_t page) {
  if (--holders_[page] == 0) {
    free_[placement_.zone_of(page)].push_back(page);
    ++free_count_;
    claim(page, {});
  }
}

}  // namespace flexattn::cache
