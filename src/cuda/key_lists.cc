#include "cuda/key_lists.h"

#include <algorithm>
#include <span>

#include "plan/checks.h"

namespace flexattn::cuda {
namespace {

using kernel::QueryStretch;

// The longest works of a section go first. It has enough to even out the load, and few enough that
// those which run together read the same queries.
constexpr std::int64_t kSectionKeys = 1 << 16;

class KeyLister {
 public:
  KeyLister(const plan::Problem& problem, const Tiling& tiling, const WorkLists& by_queries)
      : problem_(problem), tiling_(tiling), by_queries_(by_queries) {}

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
    const auto own = std::span(by_queries_.bands).subspan(bands.begin, bands.size());
    const int tiles = narrow(ceil_div(request.kv_len, tiling_.keys));
    const int group = narrow(problem_.group());
    // They are of one head, which stands for all, or of one group, or of all the heads.
    int heads = 0;
    for (const kernel::Band& band : own) {
      heads += band.token == 0 ? band.heads : 0;
    }
    const int repeats = heads == 1 ? group : 1;
    const kernel::KeyPlanes planes = {narrow(std::ssize(steps_)), heads > group ? tiles : 0, tiles,
                                      own[0].heads, own[0].rows / own[0].heads};
    columns_.resize(tiles);
    int head = 0;
    for (const kernel::Band& band : own) {
      const int row = band.token / planes.band_tokens;
      add_band(band, {row, row + 1, 0, head, repeats});
      if (band.token + band.rows / band.heads == request.q_len) {
        head = (head + band.heads * repeats) % group;
        if (head == 0) {
          close_plane();
        }
      }
    }
    return planes;
  }

  void add_band(const kernel::Band& band, QueryStretch own) {
    for (int index = band.first_stretch; index < band.end_stretch; ++index) {
      const kernel::Stretch& stretch = by_queries_.stretches[index];
      const int mark_step = (stretch.checks & kernel::kMarked) != 0 ? kernel::kMarkStep : 0;
      own.checks = stretch.checks;
      for (int tile = stretch.begin; tile < stretch.end && own.checks != kernel::kHidden;
           ++tile, own.checks += mark_step) {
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
        steps += std::int64_t{stretch.end - stretch.begin} * stretch.repeats;
        lists_.stretches.push_back(stretch);
      }
      column.clear();
      steps_.push_back(steps);
      plan::check_limit("the number of runs of tiles",
                        std::ssize(lists_.stretches) + std::ssize(steps_), kMostEntries);
      lists_.starts.push_back(narrow(std::ssize(lists_.stretches)));
    }
  }

  std::int64_t steps_of(const kernel::KeyWork& work, int b) const {
    const kernel::KeyPlanes& planes = lists_.planes[b];
    return work.tile < planes.tiles
               ? steps_[planes.first + work.kv_head * planes.head_step + work.tile]
               : 0;
  }

  // For the works of `requests` requests from `first` on. Only keys that exist count, since the
  // others may follow another request's length.
  int choose_segment(int first, int requests) {
    int tiles = 0;
    for (int b = first; b < first + requests; ++b) {
      tiles = std::max(tiles, lists_.planes[b].tiles);
    }
    std::int64_t longest = 0;
    for (kernel::KeyWork work = {}; work.kv_head < problem_.kv_heads; ++work.kv_head) {
      for (work.tile = 0; work.tile < tiles; ++work.tile) {
        std::int64_t steps = 0;
        for (int b = first; b < first + requests; ++b) {
          steps += steps_of(work, b);
        }
        longest = std::max(longest, steps);
      }
    }
    const std::int64_t segment = segment_tiles(tiling_, tiles * problem_.kv_heads, longest);
    lists_.most_segments = std::max(lists_.most_segments, ceil_div(longest, segment));
    return narrow(segment);
  }

  void add_works(KeyCover cover) {
    std::vector<kernel::KeyWork>& works = lists_.works;
    const int requests = narrow(std::ssize(problem_.requests));
    const int each = cover.shared ? requests : 1;
    std::int64_t section = 0;
    const auto close_section = [&] {
      // A work's first request stands for the others.
      std::ranges::stable_sort(
          works.begin() + section, works.end(), {},
          [&](const kernel::KeyWork& work) { return steps_of(work, work.request); });
      section = std::ssize(works);
    };
    // From the end, so that the last section is a whole one.
    for (int b = requests - each; b >= 0 && requests > 0; b -= each) {
      const std::int64_t tiles =
          ceil_div(std::max(cover.least_keys, problem_.requests[b].kv_len), tiling_.keys);
      plan::check_limit("the number of tiles of keys",
                        std::ssize(works) + tiles * problem_.kv_heads, kMostEntries);
      const int segment = choose_segment(b, each);
      for (int kv_head = narrow(problem_.kv_heads) - 1; kv_head >= 0; --kv_head) {
        for (int tile = narrow(tiles) - 1; tile >= 0; --tile) {
          works.push_back({b, each, kv_head, tile, segment});
        }
        if ((std::ssize(works) - section) * tiling_.keys >= kSectionKeys) {
          close_section();
        }
      }
    }
    close_section();
    std::ranges::reverse(works);
  }

  const plan::Problem& problem_;
  const Tiling& tiling_;
  const WorkLists& by_queries_;
  KeyWorkLists lists_;
  std::vector<std::int64_t> steps_;                 // One for each list.
  std::vector<std::vector<QueryStretch>> columns_;  // The lists of the KV head in hand.
};

}  // namespace

KeyWorkLists list_key_work(const plan::Problem& problem, const Tiling& tiling,
                           const WorkLists& by_queries, KeyCover cover) {
  return KeyLister(problem, tiling, by_queries).list(cover);
}

}  // namespace flexattn::cuda
