#include "cuda/work_lists.h"

#include <algorithm>
#include <limits>
#include <span>

#include "cuda/whole_works.h"
#include "plan/checks.h"
#include "plan/listing.h"
#include "plan/work.h"

namespace flexattn::cuda {
namespace {

using kernel::Stretch;

// Parts are short, so that one request can fill the GPU, but long enough that their results are a
// small share of the traffic. The last limit bounds a KV head's partial results.
constexpr std::int64_t kShortestPart = 256;
constexpr std::int64_t kAmplePart = 1024;
constexpr std::int64_t kWantedParts = 8;
constexpr std::int64_t kPartKeysPerRow = 8;
constexpr std::int64_t kMostPartialRows = 8192;

// The decode kernel has no epochs, so none of its four warps may have more than
// an epoch's keys of a part.
constexpr std::int64_t kMostDecodeKeys = std::int64_t{kernel::kMostParts} * 4 * kernel::kEpochKeys;

// The keys of the works that run together should take at most this share of the L2 cache.
constexpr std::int64_t kCacheShare = 3;

// Marking costs a launch, so the mod must be asked about each marked tile several times, and about
// several tiles on each multiprocessor. A mark takes at most 2 KB of the workspace, and 5 KB in
// the backward pass.
constexpr std::int64_t kFewestAsks = 4;
constexpr std::int64_t kMostMarks = 8192;

// A segment has at least so many keys or queries, since ending one costs about as much as 64 more.
// It has at most an epoch's.
constexpr std::int64_t kShortestSegment = 512;
constexpr std::int64_t kMostWantedSegments = 64;

std::int64_t keys_per_part(std::int64_t keys, std::int64_t rows) {
  const std::int64_t most =
      std::clamp<std::int64_t>(kMostPartialRows / rows, 1, kernel::kMostParts);
  return std::max({std::clamp(keys / kWantedParts, kShortestPart, kAmplePart),
                   kPartKeysPerRow * rows, ceil_div(keys, most)});
}

// Finds which tiles a band must visit, and what decides their pairs.
class TileFinder {
 public:
  TileFinder(const plan::Problem& problem, const plan::Listing& listing, std::int64_t keys)
      : problem_(problem), listing_(listing), keys_(keys) {}

  void find(std::int64_t b, Span heads, Span tokens, std::vector<Stretch>& stretches) {
    const plan::Request& request = problem_.requests[b];
    edges_.clear();
    int rows = 0;
    plan::KeyRuns last;
    const std::int64_t end = listing_.depends_on_head() ? heads.end : heads.begin + 1;
    for (std::int64_t head = heads.begin; head < end; ++head) {
      for (std::int64_t token = tokens.begin; token < tokens.end; token = last.token_end) {
        const plan::KeyRuns row = listing_.runs(b, head, token);
        if (rows == 0 || !same_tiles(row, last)) {
          add_row(row, request.kv_len);
          ++rows;
        }
        last = row;
      }
    }
    sweep(request, rows, stretches);
  }

 private:
  // From this tile on, so many more rows see a part of each tile, or all of it in one kind of run.
  struct Edge {
    std::int64_t tile = 0;
    int touching = 0;
    int full = 0;
    int partial = 0;
  };

  bool same_tiles(const plan::KeyRuns& a, plan::KeyRuns b) const {
    const bool alike = a.first_key / keys_ == b.first_key / keys_ &&
                       ceil_div(a.first_key, keys_) == ceil_div(b.first_key, keys_);
    b.first_key = a.first_key;
    return alike && a.same_keys(b);
  }

  void add_row(plan::KeyRuns row, std::int64_t kv_len) {
    row.skip_to(0);
    for (const mask::Run& run : row.runs) {
      const Span keys = row.keys(run).intersect({0, kv_len});
      if (keys.empty()) {
        break;
      }
      const Span touched{keys.begin / keys_, ceil_div(keys.end, keys_)};
      const Span covered{ceil_div(keys.begin, keys_),
                         keys.end == kv_len ? touched.end : keys.end / keys_};
      edges_.push_back({.tile = touched.begin, .touching = 1});
      edges_.push_back({.tile = touched.end, .touching = -1});
      if (!covered.empty()) {
        const int full = run.full ? 1 : 0;
        edges_.push_back({covered.begin, 0, full, 1 - full});
        edges_.push_back({covered.end, 0, -full, full - 1});
      }
    }
  }

  void sweep(const plan::Request& request, int rows, std::vector<Stretch>& stretches) {
    const bool new_keys_differ = problem_.trees || (request.placed && problem_.window > 0);
    const std::int64_t first_clipped =
        (new_keys_differ ? request.first_new_key() : request.kv_len) / keys_;
    edges_.push_back({.tile = first_clipped});
    std::ranges::sort(edges_, {}, &Edge::tile);
    const int ask = problem_.mask_graph() != nullptr ? kernel::kAsk : 0;
    const int mixed = ask | kernel::kClip | (problem_.blocks() != nullptr ? kernel::kLookUp : 0);
    const std::size_t first = stretches.size();
    Edge now;
    for (const Edge& edge : edges_) {
      if (edge.tile > now.tile && now.touching > 0) {
        const int checks = (now.full == rows      ? 0
                            : now.partial == rows ? ask
                                                  : mixed) |
                           (now.tile >= first_clipped ? kernel::kClip : 0);
        if (stretches.size() > first && stretches.back().end == now.tile &&
            stretches.back().checks == checks) {
          stretches.back().end = narrow(edge.tile);
        } else {
          stretches.push_back({narrow(now.tile), narrow(edge.tile), checks});
        }
      }
      now = {edge.tile, now.touching + edge.touching, now.full + edge.full,
             now.partial + edge.partial};
    }
  }

  const plan::Problem& problem_;
  const plan::Listing& listing_;
  std::int64_t keys_;
  std::vector<Edge> edges_;
};

class Lister {
 public:
  Lister(const plan::Problem& problem, const Tiling& tiling)
      : problem_(problem), tiling_(tiling), finder_(problem, listing_, tiling.keys) {}

  WorkLists list() && {
    listing_.build(problem_);
    choose_band_tokens();
    for (std::int64_t b = 0; b < std::ssize(problem_.requests); ++b) {
      layouts_.push_back(b > 0 && repeats(b) ? layouts_.back() : lay_out(b));
      add_request(b);
    }
    for (const plan::NewToken& token : problem_.new_tokens) {
      lists_.new_tokens.push_back({token.position, token.order, token.subtree});
    }
    add_works();
    return std::move(lists_);
  }

 private:
  struct BandInfo {
    std::int64_t head = 0;
    std::int64_t tiles = 0;
    std::int64_t checked_tiles = 0;
  };

  // A request's bands, by head. They cover `heads` heads, and serve each next so many too.
  struct Layout {
    Span bands = {};
    std::int64_t heads = 1;
    std::int64_t parts = 1;
    std::int64_t most_tiles = 0;
  };

  std::int64_t column_works() const {
    return std::max<std::int64_t>(ceil_div(problem_.v_dim, tiling_.columns), 1);
  }

  // Bands of one slab, if whole ones would leave half of the GPU idle.
  void choose_band_tokens() {
    std::int64_t bands = 0;
    for (const plan::Request& request : problem_.requests) {
      bands +=
          is_taken(tiling_.takes, problem_, request) ? ceil_div(request.q_len, tiling_.rows) : 0;
    }
    plan::check_limit("the number of tiles of queries", bands, kMostEntries);
    const std::int64_t works = bands * problem_.heads * column_works();
    plan::check_limit("the number of tiles of queries", works, kMostEntries);
    const bool few = tiling_.forward && 2 * works <= tiling_.multiprocessors;
    band_tokens_ = few ? kernel::kSlabRows : tiling_.rows;
  }

  // Whether it shows the same pairs as the request before it.
  bool repeats(std::int64_t b) const {
    const plan::Request& request = problem_.requests[b];
    const plan::Request& last = problem_.requests[b - 1];
    const bool by_request = (mask_uses(problem_) & expr::kUsesB) != 0 ||
                            !problem_.new_tokens.empty() ||
                            (problem_.blocks() != nullptr && problem_.blocks()->batch_planes > 1);
    return !by_request && request.q_len == last.q_len && request.kv_len == last.kv_len &&
           request.q_position == last.q_position;
  }

  Layout lay_out(std::int64_t b) {
    const plan::Request& request = problem_.requests[b];
    if (!is_taken(tiling_.takes, problem_, request)) {
      return {};
    }
    const bool few = tiling_.folds && !plan::has_many_queries(request);
    const std::int64_t folded = few ? problem_.group() : 1;
    const std::int64_t band_heads = ceil_div(folded, ceil_div(folded, tiling_.rows));
    const std::int64_t band_tokens = few ? tiling_.rows / band_heads : band_tokens_;
    Layout layout{.heads = listing_.depends_on_head() ? problem_.heads : folded};

    whole_bands_.clear();
    whole_stretches_.clear();
    for (std::int64_t head = 0; head < layout.heads;) {
      const Span heads{head, std::min(head + band_heads, round_down(head, folded) + folded)};
      for (std::int64_t token = 0; token < request.q_len; token += band_tokens) {
        const Span tokens{token, std::min(token + band_tokens, request.q_len)};
        const int first = narrow(std::ssize(whole_stretches_));
        finder_.find(b, heads, tokens, whole_stretches_);
        plan::check_limit("the number of runs of tiles", std::ssize(whole_stretches_),
                          kMostEntries);
        whole_bands_.push_back(
            {head,
             {narrow(token), narrow(heads.size() * tokens.size()), narrow(heads.size()), 0, first,
              narrow(std::ssize(whole_stretches_))}});
      }
      head = heads.end;
    }

    cuts_.assign(1, 0);
    if (few && tiling_.forward) {
      cut_keys(folded * request.q_len);
    }
    cuts_.push_back(std::numeric_limits<int>::max());
    layout.parts = std::ssize(cuts_) - 1;
    layout.bands.begin = std::ssize(lists_.bands);
    for (const auto& [head, band] : whole_bands_) {
      for (std::int64_t part = 0; part < layout.parts; ++part) {
        add_band(request, head, band, part);
        layout.most_tiles = std::max(layout.most_tiles, infos_.back().tiles);
      }
    }
    layout.bands.end = std::ssize(lists_.bands);
    return layout;
  }

  // Gives each part as many of the tiles that any band lists.
  void cut_keys(std::int64_t rows) {
    listed_ = whole_stretches_;
    std::ranges::sort(listed_, {}, &Stretch::begin);
    std::int64_t tiles = 0;
    int reached = 0;
    for (Stretch& stretch : listed_) {
      stretch.begin = std::max(stretch.begin, reached);
      stretch.end = reached = std::max(stretch.end, reached);
      tiles += stretch.end - stretch.begin;
    }
    if (tiles == 0) {
      return;
    }
    const std::int64_t longest = ceil_div(keys_per_part(tiles * tiling_.keys, rows), tiling_.keys);
    const std::int64_t each = ceil_div(tiles, ceil_div(tiles, longest));
    std::int64_t to_cut = each;
    for (const Stretch& stretch : listed_) {
      for (to_cut += stretch.begin; to_cut < stretch.end; to_cut += each) {
        cuts_.push_back(narrow(to_cut));
      }
      to_cut -= stretch.end;
    }
  }

  void add_band(const plan::Request& request, std::int64_t head, kernel::Band band,
                std::int64_t part) {
    const std::span whole = std::span(whole_stretches_)
                                .subspan(band.first_stretch, band.end_stretch - band.first_stretch);
    BandInfo info{.head = head};
    band.part = narrow(part);
    band.first_stretch = narrow(std::ssize(lists_.stretches));
    for (const Stretch& stretch : whole) {
      const Span tiles = Span{stretch.begin, stretch.end}.intersect({cuts_[part], cuts_[part + 1]});
      if (!tiles.empty()) {
        lists_.stretches.push_back({narrow(tiles.begin), narrow(tiles.end), stretch.checks});
        info.tiles += tiles.size();
        info.checked_tiles += stretch.checks != 0 ? tiles.size() : 0;
      }
    }
    if (info.tiles == 0) {  // Rows that see nothing must still be written.
      const int tile = narrow(request.first_key / tiling_.keys);
      lists_.stretches.push_back({tile, tile + 1, kernel::kHidden});
    }
    plan::check_limit("the number of runs of tiles", std::ssize(lists_.stretches), kMostEntries);
    band.end_stretch = narrow(std::ssize(lists_.stretches));
    lists_.counts.most_band_rows = std::max<std::int64_t>(lists_.counts.most_band_rows, band.rows);
    lists_.bands.push_back(band);
    infos_.push_back(info);
  }

  void add_request(std::int64_t b) {
    const plan::Request& request = problem_.requests[b];
    WorkCounts& counts = lists_.counts;
    kernel::Request listed{.q_position = request.q_position,
                           .q_begin = request.q_begin,
                           .kv_begin = request.kv_begin,
                           .first_slot = counts.partial_slots,
                           .q_len = narrow(request.q_len),
                           .kv_len = narrow(request.kv_len),
                           .first_key = narrow(request.first_key),
                           .parts = narrow(layouts_[b].parts),
                           .first_block = 0,
                           .next_block = 0};
    if (const mask::BlockMaskData* blocks = problem_.blocks()) {
      listed.first_block = narrow(request.q_position / blocks->q_block);
      listed.next_block = saturate(blocks->q_block - request.q_position % blocks->q_block);
    }
    if (listed.parts > 1) {
      const std::int64_t rows = problem_.heads * request.q_len;
      lists_.split_requests.push_back(narrow(b));
      ++counts.split_requests;
      counts.most_split_rows = std::max(counts.most_split_rows, rows);
      counts.partial_slots += rows * listed.parts;
    }
    lists_.requests.push_back(listed);
    if (!tiling_.forward) {
      const Layout& layout = layouts_[b];
      const std::int64_t works = layout.bands.size() * (problem_.heads / layout.heads);
      const std::int64_t segment = segment_tiles(tiling_, works, layout.most_tiles);
      lists_.segments.push_back(narrow(segment));
      counts.most_segments = std::max(counts.most_segments, ceil_div(layout.most_tiles, segment));
    }
  }

  void add_kv_head(int b, std::int64_t kv_head) {
    const Layout& layout = layouts_[b];
    const std::int64_t group = problem_.group();
    const std::int64_t groups = std::max<std::int64_t>(layout.heads / group, 1);
    const std::int64_t count = layout.bands.size() / groups;
    const std::int64_t first = layout.bands.begin + kv_head % groups * count;
    for (std::int64_t head = kv_head * group; head < (kv_head + 1) * group; head += layout.heads) {
      for (std::int64_t band = first; band < first + count; ++band) {
        const BandInfo& info = infos_[band];
        for (std::int64_t piece = 0; piece < column_works(); ++piece) {
          lists_.works.push_back({b, narrow(band),
                                  narrow(round_down(head, layout.heads) + info.head),
                                  narrow(piece * tiling_.columns)});
          lists_.counts.tiles += info.tiles;
          lists_.counts.checked_tiles += info.checked_tiles;
        }
      }
    }
    plan::check_limit("the number of works", std::ssize(lists_.works), kMostEntries);
  }

  // KV heads go in sections whose keys fit the cache together, and a section's longest works go
  // first. The list is made from its end, so that the last section is a whole one of short works.
  void add_works() {
    std::vector<int> order;
    for (int b = narrow(std::ssize(layouts_)) - 1; b >= 0; --b) {
      if (!layouts_[b].bands.empty()) {
        order.push_back(b);
      }
    }
    std::ranges::stable_sort(order, {}, [&](int b) { return layouts_[b].most_tiles; });
    std::vector<kernel::Work>& works = lists_.works;
    std::int64_t section = 0;
    std::int64_t bytes = 0;
    const auto close_section = [&] {
      std::ranges::stable_sort(works.begin() + section, works.end(), {},
                               [&](const kernel::Work& work) { return infos_[work.band].tiles; });
      section = std::ssize(works);
      bytes = 0;
    };
    const std::int64_t key_bytes =
        (problem_.qk_dim + problem_.v_dim) * static_cast<std::int64_t>(size_of(problem_.k_dtype));
    for (const int b : order) {
      const plan::Request& request = problem_.requests[b];
      for (std::int64_t kv_head = problem_.kv_heads - 1; kv_head >= 0; --kv_head) {
        add_kv_head(b, kv_head);
        bytes += (request.kv_len - request.first_key) * key_bytes;
        if (bytes >= tiling_.cache_bytes / kCacheShare) {
          close_section();
        }
      }
    }
    close_section();
    std::ranges::reverse(works);
    lists_.counts.works = std::ssize(works);
  }

  const plan::Problem& problem_;
  const Tiling& tiling_;
  plan::Listing listing_;
  TileFinder finder_;
  std::int64_t band_tokens_ = 0;
  WorkLists lists_;
  std::vector<BandInfo> infos_;  // One for each band.
  std::vector<Layout> layouts_;  // One for each request.

  // Of the request in hand, before its keys are split. Each band comes with its first head.
  std::vector<std::pair<std::int64_t, kernel::Band>> whole_bands_;
  std::vector<Stretch> whole_stretches_;
  std::vector<Stretch> listed_;
  std::vector<int> cuts_;  // Part p has the tiles [cuts_[p], cuts_[p + 1]).
};

// Marks the asked tiles of bands that many works share.
void add_marks(const Tiling& tiling, WorkLists& lists) {
  struct Uses {
    std::int64_t count = 0;
    int work = 0;
  };
  std::vector<Uses> uses(lists.bands.size());
  for (int work = 0; work < std::ssize(lists.works); ++work) {
    Uses& band = uses[lists.works[work].band];
    band = {band.count + 1, work};
  }
  std::vector<std::pair<Stretch*, int>> chosen;
  std::int64_t marks = 0;
  std::int64_t asks = 0;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    const kernel::Band& band = lists.bands[index];
    for (int at = band.first_stretch; at < band.end_stretch; ++at) {
      Stretch& stretch = lists.stretches[at];
      const std::int64_t tiles = stretch.end - stretch.begin;
      if (uses[index].count >= kFewestAsks && (stretch.checks & kernel::kAsk) != 0 &&
          marks + tiles <= kMostMarks) {
        chosen.emplace_back(&stretch, uses[index].work);
        marks += tiles;
        asks += tiles * uses[index].count;
      }
    }
  }
  if (asks < kFewestAsks * tiling.multiprocessors) {
    return;
  }
  for (const auto& [stretch, work] : chosen) {
    const int first = narrow(std::ssize(lists.marks));
    for (int tile = stretch->begin; tile < stretch->end; ++tile) {
      lists.marks.push_back({work, {narrow(tile * tiling.keys), stretch->checks}});
    }
    stretch->checks = kernel::kMarked + first * kernel::kMarkStep;
  }
  lists.counts.marks = marks;
}

}  // namespace

bool is_taken(Takes takes, const plan::Problem& problem, const plan::Request& request) {
  if (request.q_len == 0 || problem.heads == 0) {
    return false;
  }
  const bool few =
      request.q_len * problem.group() <= kernel::kDecodeRows && request.kv_len <= kMostDecodeKeys;
  return takes == Takes::all || few == (takes == Takes::few_rows);
}

int mask_uses(const plan::Problem& problem) {
  const expr::Graph* graph = problem.mask_graph();
  return graph != nullptr ? graph->uses() : 0;
}

std::int64_t segment_tiles(const Tiling& tiling, std::int64_t works, std::int64_t tiles) {
  const std::int64_t wanted = std::clamp<std::int64_t>(
      tiling.multiprocessors * tiling.resident_blocks / std::max<std::int64_t>(works, 1), 1,
      kMostWantedSegments);
  return std::clamp(ceil_div(tiles, wanted), kShortestSegment / tiling.keys,
                    kernel::kEpochKeys / tiling.keys);
}

WorkLists list_work(const plan::Problem& problem, const Tiling& tiling) {
  WorkLists lists = Lister(problem, tiling).list();
  if (tiling.takes == Takes::few_rows) {
    join_parts(tiling, lists);
  } else {
    add_marks(tiling, lists);
  }
  return lists;
}

}  // namespace flexattn::cuda
