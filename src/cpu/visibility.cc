#include "cpu/visibility.h"

#include <algorithm>

namespace flexattn::cpu {
namespace {

void find_segments(std::int64_t keys, std::uint64_t all, TileMask& mask) {
  std::uint64_t common = all;
  for (std::int64_t begin = 0; begin < keys; begin += kKeyGroup) {
    const std::int64_t end = std::min(begin + kKeyGroup, keys);
    std::uint64_t any = 0;
    std::uint64_t every = all;
    for (std::int64_t key = begin; key < end; ++key) {
      any |= mask.visible[key];
      every &= mask.visible[key];
    }
    if (any == 0) {
      continue;
    }
    common &= every;
    if (mask.empty() || mask.segments().back().end != begin) {
      mask.segment_list[mask.segment_count++].begin = begin;
    }
    mask.segment_list[mask.segment_count - 1].end = end;
  }
  mask.hides = common != all;
}

}  // namespace

void PanelVisibility::start(const plan::Listing& listing, const Panel& panel) {
  panel_ = panel;
  group_count_ = 0;
  for (int row = 0; row < panel.rows;) {
    const Query& query = panel.queries[row];
    const plan::KeyRuns listed = listing.runs(query.request, query.head, query.token);
    const auto rows = static_cast<int>(
        panel.consecutive ? std::min<std::int64_t>(listed.token_end - query.token, panel.rows - row)
                          : 1);
    const auto same = std::ranges::find_if(groups(), [&](const Group& group) {
      return group.listed.runs.data() == listed.runs.data() &&
             group.listed.runs.size() == listed.runs.size();
    });
    Group& group = same != groups().end() ? *same : groups_[group_count_++] = {0, listed};
    group.rows |= (~std::uint64_t{0} >> (kMostPanelRows - rows)) << row;
    row += rows;
  }
}

std::int64_t PanelVisibility::seek(std::int64_t key) {
  std::int64_t first = kMaxPosition;
  for (Group& group : groups()) {
    plan::KeyRuns& listed = group.listed;
    while (!listed.runs.empty() && listed.keys(listed.runs.front()).end <= key) {
      listed.runs = listed.runs.subspan(1);
    }
    if (!listed.runs.empty()) {
      first = std::min(first, listed.keys(listed.runs.front()).begin);
    }
  }
  return std::max(first, key);
}

void PanelVisibility::look(Span keys, const BoundMod& mod, std::byte* scratch, TileMask& mask) {
  mask.hides = false;
  mask.segment_count = 0;
  if (seek(keys.begin) >= keys.end) {
    return;
  }
  const auto is_full = [&](const mask::Run& run) { return run.full || !mod.defined(); };
  if (std::ranges::all_of(groups(), [&](const Group& group) {
        const plan::KeyRuns& listed = group.listed;
        return !listed.runs.empty() && is_full(listed.runs.front()) &&
               listed.keys(listed.runs.front()).contains(keys);
      })) {
    mask.segment_list[mask.segment_count++] = {0, keys.size()};
    return;
  }

  std::array<std::uint64_t, kTileKeys> partial{};
  mask.visible = {};
  Span undecided{kTileKeys, 0};
  for (const Group& group : groups()) {
    for (const mask::Run& run : group.listed.runs) {
      const Span part = group.listed.keys(run).intersect(keys).shifted(-keys.begin);
      if (part.empty()) {
        break;
      }
      auto& words = is_full(run) ? mask.visible : partial;
      const std::uint64_t rows = group.rows;
      for (std::int64_t key = part.begin; key < part.end; ++key) {
        words[key] |= rows;
      }
      if (!is_full(run)) {
        undecided = {std::min(undecided.begin, part.begin), std::max(undecided.end, part.end)};
      }
    }
  }
  if (!undecided.empty()) {
    mod.apply_mask({panel_, undecided.shifted(keys.begin)}, &partial[undecided.begin], scratch);
    for (std::int64_t key = undecided.begin; key < undecided.end; ++key) {
      mask.visible[key] |= partial[key];
    }
  }
  find_segments(keys.size(), all_rows(panel_), mask);
}

}  // namespace flexattn::cpu
