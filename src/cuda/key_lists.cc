#include "cuda/key_lists.h"

#include <algorithm>
#include <limits>

#include "plan/checks.h"

namespace flexattn::cuda {
namespace {

using kernel::kTileSide;
using kernel::QueryStretch;

// The longest works of a section go first. It has enough to even out the load, and few enough that
// those which run together read the same queries.
constexpr std::int64_t kSectionWorks = 1024;

class KeyLister {
 public:
  KeyLister(const plan::Problem& problem, const WorkLists& by_queries)
      : problem_(problem), by_queries_(by_queries) {}

  KeyWorkLists list(KeyCover cover) && {
    // A request's bands follow each other, by head if its heads differ.
    std::vector<Span> bands(problem_.requests.size());
    for (const kernel::Work& work : by_queries_.works) {
      const Span one{work.band, work.band + 1};
      Span& all = bands[work.request];
      all = all.empty() ? one : hull(all, one);
    }
    for (std::size_t b = 0; b < bands.size(); ++b) {
      const bool repeats = b > 0 && !bands[b].empty() && !bands[b - 1].empty() &&
                           bands[b].begin == bands[b - 1].begin;
      lists_.planes.push_back(repeats ? lists_.planes.back()
                                      : transpose(problem_.requests[b], bands[b]));
    }
    add_works(cover);
    return std::move(lists_);
  }

 private:
  kernel::KeyPlanes transpose(const plan::Request& request, Span bands) {
    if (bands.empty()) {
      return {};
    }
    const std::int64_t tiles = ceil_div(request.kv_len, kTileSide);
    const std::int64_t head_bands = ceil_div(request.q_len, kTileSide);
    const bool by_head = bands.size() > head_bands;
    const kernel::KeyPlanes planes = {narrow(std::ssize(steps_)), by_head ? narrow(tiles) : 0,
                                      narrow(tiles)};
    const int group = narrow(problem_.group());
    columns_.resize(tiles);
    for (std::int64_t band = bands.begin; band < bands.end;) {
      for (int head = 0; head < (by_head ? group : 1); ++head) {
        for (int row = 0; row < head_bands; ++row) {
          add_band(by_queries_.bands[band++], {row, row + 1, 0, head, by_head ? 1 : group});
        }
      }
      close_plane();
    }
    return planes;
  }

  void add_band(const kernel::Band& band, QueryStretch own) {
    for (int index = band.first_stretch; index < band.end_stretch; ++index) {
      const kernel::Stretch& stretch = by_queries_.stretches[index];
      own.checks = stretch.checks;
      for (int tile = stretch.begin; tile < stretch.end && own.checks != kernel::kHidden; ++tile) {
        std::vector<QueryStretch>& column = columns_[tile];
        if (!column.empty() && column.back().end == own.begin && column.back().head == own.head &&
            column.back().checks == own.checks) {
          column.back().end = own.end;
        } else {
          column.push_back(own);
        }
      }
    }
  }

  void close_plane() {
    for (std::vector<QueryStretch>& column : columns_) {
      std::int64_t steps = 0;
      for (const QueryStretch& stretch : column) {
        steps += std::int64_t{stretch.end - stretch.begin} * stretch.heads;
        lists_.stretches.push_back(stretch);
      }
      column.clear();
      steps_.push_back(steps);
      plan::check_limit("the number of runs of tiles",
                        std::ssize(lists_.stretches) + std::ssize(steps_), kMostEntries);
      lists_.starts.push_back(narrow(std::ssize(lists_.stretches)));
    }
  }

  // Of its first request, which stands for the others.
  std::int64_t steps_of(const kernel::KeyWork& work) const {
    const kernel::KeyPlanes& planes = lists_.planes[work.request];
    return work.tile < planes.tiles
               ? steps_[planes.first + work.kv_head * planes.head_step + work.tile]
               : 0;
  }

  void add_works(KeyCover cover) {
    std::vector<kernel::KeyWork>& works = lists_.works;
    const int requests = narrow(std::ssize(problem_.requests));
    const int each = cover.shared ? requests : 1;
    std::int64_t section = 0;
    const auto close_section = [&] {
      std::ranges::stable_sort(works.begin() + section, works.end(), {},
                               [&](const kernel::KeyWork& work) { return steps_of(work); });
      section = std::ssize(works);
    };
    // From the end, so that the last section is a whole one.
    for (int b = requests - each; b >= 0 && requests > 0; b -= each) {
      const std::int64_t tiles =
          ceil_div(std::max(cover.least_keys, problem_.requests[b].kv_len), kTileSide);
      plan::check_limit("the number of tiles of keys",
                        std::ssize(works) + tiles * problem_.kv_heads, kMostEntries);
      for (int kv_head = narrow(problem_.kv_heads) - 1; kv_head >= 0; --kv_head) {
        for (int tile = narrow(tiles) - 1; tile >= 0; --tile) {
          works.push_back({b, each, kv_head, tile});
        }
        if (std::ssize(works) - section >= kSectionWorks) {
          close_section();
        }
      }
    }
    close_section();
    std::ranges::reverse(works);
  }

  const plan::Problem& problem_;
  const WorkLists& by_queries_;
  KeyWorkLists lists_;
  std::vector<std::int64_t> steps_;                 // One for each list.
  std::vector<std::vector<QueryStretch>> columns_;  // The lists of the KV head in hand.
};

}  // namespace

Tiling backward_tiling(std::int64_t cache_bytes) {
  return {.rows = kTileSide,
          .keys = kTileSide,
          .columns = std::numeric_limits<int>::max(),
          .cache_bytes = cache_bytes,
          .forward = false};
}

KeyWorkLists list_key_work(const plan::Problem& problem, const WorkLists& by_queries,
                           KeyCover cover) {
  return KeyLister(problem, by_queries).list(cover);
}

}  // namespace flexattn::cuda
