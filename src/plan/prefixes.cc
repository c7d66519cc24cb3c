#include "plan/prefixes.h"

#include <algorithm>

#include "plan/work.h"

namespace flexattn::plan {
namespace {

std::span<const std::int64_t> pages_of(const Problem& problem, std::int32_t b) {
  const Request& request = problem.requests[b];
  return std::span(problem.pages)
      .subspan(request.kv_begin, ceil_div(request.kv_len, problem.page_size));
}

// New tokens are never shared: trees and positions make them differ between requests.
std::int64_t common_keys(const Problem& problem, std::int32_t a, std::int32_t b) {
  const auto pages = pages_of(problem, a);
  const std::int64_t same = std::ranges::mismatch(pages, pages_of(problem, b)).in1 - pages.begin();
  return round_down(std::min({same * problem.page_size, problem.requests[a].first_new_key(),
                              problem.requests[b].first_new_key()}),
                    kSplitGrid);
}

}  // namespace

void find_shared_prefixes(Problem& problem) {
  std::vector<std::int32_t>& order = problem.prefix_members;
  for (std::int32_t b = 0; b < std::ssize(problem.requests); ++b) {
    const Request& request = problem.requests[b];
    if (request.q_len > 0 && !has_many_queries(request) && request.window_key() == 0 &&
        request.first_new_key() >= kSplitGrid) {
      order.push_back(b);
    }
  }
  // Sorted by their pages, requests with a common prefix are neighbours.
  std::ranges::sort(order, [&](std::int32_t a, std::int32_t b) {
    return std::ranges::lexicographical_compare(pages_of(problem, a), pages_of(problem, b));
  });

  std::int64_t kept = 0;
  for (std::int64_t first = 0, end = 0; first < std::ssize(order); first = end) {
    std::int64_t keys = kMaxPosition;
    std::int64_t tokens = problem.requests[order[first]].q_len;
    for (end = first + 1; end < std::ssize(order); ++end) {
      const std::int64_t with_next = std::min(keys, common_keys(problem, order[first], order[end]));
      // A group saves reading its prefix for each member but one. The next request joins unless
      // that shortens the prefix by more than it gains, or it has more in common with the one
      // after.
      const std::int64_t gain = with_next * (end - first) - keys * (end - first - 1);
      const bool better_after = end + 1 < std::ssize(order) &&
                                common_keys(problem, order[end], order[end + 1]) > 2 * with_next;
      tokens += problem.requests[order[end]].q_len;
      if (gain <= 0 || better_after || tokens * problem.group() > kMostFoldedRows) {
        break;
      }
      keys = with_next;
    }
    if (end - first > 1) {
      problem.prefixes.push_back({{kept, kept + end - first}, keys});
      for (std::int64_t member = first; member < end; ++member) {
        problem.requests[order[member]].shared_keys = keys;
        order[kept++] = order[member];
      }
    }
  }
  order.resize(kept);
}

}  // namespace flexattn::plan
