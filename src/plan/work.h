#pragma once

// The pieces of a schedule, as kernels see them.

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/math.h"
#include "plan/problem.h"

namespace flexattn::plan {

// A request with at most this many queries has few: all the queries that read one KV head share
// tiles.
inline constexpr std::int64_t kFewQueries = 64;

inline bool has_many_queries(const Request& request) { return request.q_len > kFewQueries; }

// Past this many rows, reading the keys again costs nothing next to the arithmetic.
inline constexpr std::int64_t kMostFoldedRows = 1024;

// Shared prefixes end only at multiples of this, and keys are split there if they can be.
inline constexpr std::int64_t kSplitGrid = 128;

// How an item finds the keys that its queries have selected.
enum class Walk : std::uint8_t {
  plain,     // As it would without them. Any selection acts as a mask.
  by_token,  // Each token's heads meet that token's keys. The item's `keys` count those alone.
  by_block,  // Each block of keys meets the rows that chose it.
};

// The most of those rows that a kernel takes at a time.
inline constexpr std::int64_t kMostListedRows = 192;

// Some queries of some heads, which all read one KV head, against a range of keys.
struct WorkItem {
  std::int64_t request = 0;
  Span heads;
  Span tokens;
  Span keys;
  // Its tiles of keys lie on a grid from here. The rows see nothing between this and `keys`.
  std::int64_t origin = 0;
  // With split keys, the item's result is one part of a Merge.
  std::int32_t merge = -1;
  std::int32_t part = 0;
  // For a SharedPrefix, its members. The item then has all the tokens of each, `tokens` only counts
  // them, and member i's Merge is `merge + i`.
  Span members = {};
  // With few queries it may have only these of its rows, which count head by head.
  Span slice = {};
  double pairs = 0;  // That it visits.
  double cost = 0;   // In the same unit.
  int node = 0;      // The NUMA node that has its keys.
  Walk walk = Walk::plain;
  // For one block of such a walk: its rows, which count head by head.
  std::span<const std::int32_t> listed = {};

  std::int64_t uncut_rows() const { return heads.size() * tokens.size(); }
  Span own_rows() const { return slice.empty() ? Span{0, uncut_rows()} : slice; }
  std::int64_t rows() const { return own_rows().size(); }
  // The most that a kernel has of them.
  std::int64_t rows_at_once() const {
    if (walk == Walk::by_block) {
      return listed.empty() ? std::min(rows(), kMostListedRows) : std::ssize(listed);
    }
    return walk == Walk::by_token ? rows() / tokens.size() : rows();
  }
};

// Whether the item's panels each have consecutive tokens of one head.
inline bool has_long_panels(const Problem& problem, const WorkItem& item) {
  return item.walk == Walk::plain && has_many_queries(problem.requests[item.request]);
}

// The size of the fewest equal pieces, of at most `most`, that cover `total`.
inline std::int64_t even_piece(std::int64_t total, std::int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// The partial results for all rows of one request and KV head. Each part has a slot for each row,
// laid out [heads][tokens].
struct Merge {
  std::int64_t request = 0;
  Span heads;
  std::int64_t rows = 0;
  std::int64_t parts = 0;
  std::int64_t first_part = 0;  // In the schedule's part_slots().
  // Each band of rows has a tree of its own, so that several threads can add up one merge.
  std::int64_t band_rows = 0;
  std::int64_t band_nodes = 0;
  // Node `first_node + i * band_nodes + p / kMergeWidth` takes band i of part p.
  std::int64_t first_node = 0;
};

// Parts are added up in a tree with this many children to a node, so that the thread that finishes
// last has little left to do.
inline constexpr int kMergeWidth = 4;

// Adds up the parts `part + i * step` of a Merge, for i below `children`, in place of the first.
struct MergeNode {
  std::int32_t merge = 0;
  std::int32_t part = 0;
  std::int32_t step = 1;
  std::int32_t children = 0;
  std::int64_t parent = -1;  // The root has none, and writes the outputs.
  Span rows = {};
};

}  // namespace flexattn::plan
