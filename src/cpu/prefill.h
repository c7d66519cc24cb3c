#pragma once

// The kernel for many queries. Scores are transposed: keys are rows and queries are lanes.

#include <cstddef>
#include <cstdint>

#include "core/memory.h"
#include "cpu/context.h"

namespace flexattn::cpu {

// One thread's memory for items of up to `rows` rows.
struct PrefillScratch;

struct PrefillKernel {
  std::int64_t panel_rows;
  // The values of the summed dimension in one 32-bit word of a packed operand.
  int depth;
  void (*run)(const Context& context, const plan::WorkItem& item, const PrefillScratch& scratch);
  void (*merge)(const Context& context, const plan::Merge& merge);
};

const PrefillKernel& prefill_kernel(Isa isa, DType dtype);

// The running softmax of one panel.
struct PanelState {
  Panel panel;
  // The panel whose visibility and mask serve this one too, as those of other heads often do.
  const PanelState* mask_owner;
  PanelVisibility visibility;
  TileMask mask;
  float* queries;   // [words of qk_dim][lanes]
  float* weighted;  // [v_dim][lanes]
  alignas(kCacheLine) std::array<float, kMostPanelRows> largest;
  alignas(kCacheLine) std::array<float, kMostPanelRows> sum;
};

struct PrefillScratch {
  std::int64_t key_pitch;       // Words from one staged key to the next.
  std::int64_t strip_step;      // Words from one strip of staged values to the next.
  std::int64_t query_words;     // Of one panel's packed queries.
  std::int64_t weighted_words;  // Of one panel's sums.
  Query* queries;
  PanelState* panels;
  float* packed_queries;
  float* weighted;
  float* keys;
  float* values;
  float* scores;  // [kTileKeys][lanes]
  float* rows;    // A vector's worth of finished rows.
  std::byte* mods;

  PrefillScratch(Arena& arena, const plan::Problem& problem, const PrefillKernel& kernel,
                 std::int64_t most_rows, std::int64_t most_panels, std::int64_t mod_bytes) {
    const std::int64_t qk_words = round_up(ceil_div(problem.qk_dim, kernel.depth), kMostLanes);
    const std::int64_t v_words = round_up(problem.v_dim, kMostLanes);
    // The extra cache line keeps a kernel's rows out of one cache set.
    key_pitch = qk_words + kMostLanes;
    strip_step = (kTileKeys / kernel.depth + 1) * kMostLanes;
    query_words = qk_words * kernel.panel_rows;
    weighted_words = v_words * kernel.panel_rows;
    queries = arena.take<Query>(most_rows);
    panels = arena.take<PanelState>(most_panels);
    packed_queries = arena.take<float>(most_panels * query_words);
    weighted = arena.take<float>(most_panels * weighted_words);
    keys = arena.take<float>(kTileKeys * key_pitch);
    values = arena.take<float>(v_words / kMostLanes * strip_step);
    scores = arena.take<float>(kTileKeys * kernel.panel_rows);
    rows = arena.take<float>(kMostLanes * v_words);
    mods = arena.take<std::byte>(mod_bytes);
  }
};

// Many queries fill panels head by head, so that positions count up along the lanes. Few queries
// of several heads share panels.
std::int64_t count_panels(const plan::Problem& problem, const plan::WorkItem& item,
                          std::int64_t panel_rows);
std::span<PanelState> start_panels(const Context& context, const plan::WorkItem& item,
                                   std::int64_t panel_rows, const PrefillScratch& scratch);

// The keys of one tile that an item works on.
struct KeyTile {
  std::int64_t first = 0;  // Where the tile starts in the request.
  Span seen;               // From there, the keys that some panel sees.
};

// Moves to the next tile in which some panel sees a key, and sets every panel's mask. Start with
// an empty `seen`. Returns false after the last.
bool next_tile(const Context& context, const plan::WorkItem& item, std::span<PanelState> panels,
               std::byte* mod_scratch, KeyTile& tile);

}  // namespace flexattn::cpu
