#pragma once

// Finds the tiles of keys that a score mod makes too light to matter to a panel of queries.
//
// One key that all of the panel sees, the anchor, gives a lower bound on each row's sum of weights.
// The lengths of the queries and of a tile's keys bound their products, and range analysis turns
// that into a bound on the modified scores. A tile is left out if each of its keys then weighs less
// than 2^-24 of the anchor, divided by the number of keys. It must weigh less still where its keys
// or values are larger than the anchor's, so a key or value that is not finite is never left out.
//
// Only tiles that all of the panel sees whole are read, so hidden keys decide nothing. Nor does
// anything outside the request, or how threads share the work.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/memory.h"
#include "cpu/attention/row_sizes.h"
#include "cpu/attention/visibility.h"
#include "plan/listing.h"

namespace flexattn::cpu {

// Which requests of a plan may have such tiles, and the memory that finding them takes.
class NegligiblePlan {
 public:
  // Reuses its memory.
  void build(const plan::Problem& problem);

  bool any() const { return tiles() > 0; }
  // Those of one KV head, or none if the request is not worth a search.
  Span tiles_of(std::int64_t b) const { return {ends_[b], ends_[b + 1]}; }
  std::int64_t tiles() const { return ends_.empty() ? 0 : ends_.back(); }
  // What each thread needs.
  std::int64_t scratch_bytes() const { return scratch_bytes_; }

 private:
  std::vector<std::int64_t> ends_;
  std::int64_t scratch_bytes_ = 0;
};

// Shared by all threads of a run. The first to need a measure notes it for the others.
class Negligible {
 public:
  Negligible(Arena& arena, const NegligiblePlan& plan, const plan::Problem& problem);

  // Before any thread uses it.
  void start(const plan::Listing& listing, const plan::Arguments& arguments, Isa isa);

  // False if `find` would find nothing in this head.
  bool is_possible(std::int64_t b, std::int64_t head, std::byte* scratch) const;

  // For the panel that has `token`, where panels of `panel_rows` lie on a grid from the first.
  DroppedKeys find(std::int64_t b, std::int64_t head, std::int64_t token, std::int64_t panel_rows,
                   std::byte* scratch) const;

 private:
  class Search;

  const NegligiblePlan& plan_;
  const plan::Problem& problem_;
  const plan::Listing* listing_ = nullptr;
  const plan::Arguments* arguments_ = nullptr;
  const RowSizes* sizes_ = nullptr;
  // These are negative until they are known.
  std::span<float> possible_;     // For each request and head, 0 or 1.
  std::span<float> key_norms_;    // For each KV head and tile.
  std::span<float> value_sizes_;  // Likewise.
};

}  // namespace flexattn::cpu
