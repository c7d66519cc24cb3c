#include "cuda/whole_works.h"

#include <algorithm>
#include <functional>
#include <span>

namespace flexattn::cuda {
namespace {

// Parts take about this much longer, in percent, so whole works may lose as much at their end.
constexpr std::int64_t kCostOfParts = 10;

struct WholeWork {
  kernel::Work work;
  std::int64_t tiles = 0;
};

std::int64_t tiles_of(const WorkLists& lists, const kernel::Work& first) {
  const auto bands =
      std::span(lists.bands).subspan(first.band, lists.requests[first.request].parts);
  std::int64_t tiles = 0;
  for (int at = bands.front().first_stretch; at < bands.back().end_stretch; ++at) {
    tiles += lists.stretches[at].end - lists.stretches[at].begin;
  }
  return tiles;
}

// The tiles that the GPU could have read while its last blocks ran. Blocks share the bandwidth
// evenly, and it takes one on each multiprocessor to use nearly all of it.
std::int64_t idle_tiles(const Tiling& tiling, std::span<const WholeWork> works) {
  std::vector<std::int64_t> ends(tiling.multiprocessors * tiling.resident_blocks);
  for (const WholeWork& work : works) {
    std::ranges::pop_heap(ends, std::greater());
    ends.back() += work.tiles;
    std::ranges::push_heap(ends, std::greater());
  }
  std::ranges::sort(ends, std::greater());
  std::int64_t idle = 0;
  for (std::int64_t block = 0; block < tiling.multiprocessors; ++block) {
    idle += ends.front() - ends[block];
  }
  return idle;
}

}  // namespace

void join_parts(const Tiling& tiling, WorkLists& lists) {
  std::vector<WholeWork> works;
  for (const kernel::Work& work : lists.works) {
    if (lists.bands[work.band].part == 0) {
      works.push_back({work, tiles_of(lists, work)});
    }
  }
  std::ranges::stable_sort(works, std::greater(), &WholeWork::tiles);
  if (100 * idle_tiles(tiling, works) > kCostOfParts * lists.counts.tiles) {
    return;
  }
  lists.works.resize(works.size());
  std::ranges::transform(works, lists.works.begin(), &WholeWork::work);
  lists.split_requests.clear();
  WorkCounts& counts = lists.counts;
  counts.works = std::ssize(works);
  counts.split_requests = counts.most_split_rows = counts.partial_slots = 0;
  counts.whole = true;
}

}  // namespace flexattn::cuda
