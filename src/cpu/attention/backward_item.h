#pragma once

// One thread's part of the backward pass: strips of queries against tiles of keys.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/memory.h"
#include "cpu/attention/backward_schedule.h"
#include "cpu/attention/row_softmaxes.h"
#include "cpu/attention/tile_walker.h"
#include "cpu/engines/backward_loops.h"
#include "cpu/mods/backward.h"
#include "plan/listing.h"

namespace flexattn::cpu {

// The sizes of the buffers. Pitches and sizes are in 32-bit words.
struct BackwardSizes {
  BackwardSizes(const plan::Problem& problem, const BackwardLoops& loops);

  // The queries of a block are summed in registers before they are added to a dK or dV.
  std::int64_t block_panels;
  std::int64_t strip_panels;
  std::int64_t qk_pitch;
  std::int64_t v_pitch;
  std::int64_t tile_words;
  std::int64_t strip_sums;  // Of a strip's dQ.
};

// Shared by all threads of a call.
struct BackwardContext {
  const plan::Problem& problem;
  const plan::Backward& call;
  const plan::Listing& listing;
  const BackwardSchedule& schedule;
  const BackwardLoops& loops;
  const BackwardSizes& sizes;
  RowSoftmaxes& softmaxes;
  BoundMod mask_mod = {};
  BoundMod score_mod = {};
  const ModBackward* mod_backward = nullptr;  // Null if it would do nothing.
  std::int64_t mod_bytes = 0;
};

// The running gradients of a unit: a row for each of its keys, and a ring of strips.
struct UnitSums {
  UnitSums(Arena& arena, const BackwardSizes& sizes, const Unit& unit);

  Matrix keys;
  Matrix values;
  float* queries;
};

// delta[i] = dO . O - dlse for at most kMostPanelRows tokens.
void compute_deltas(const BackwardContext& context, std::int64_t b, std::int64_t head, Span tokens,
                    float* deltas);

class BackwardWorker {
 public:
  BackwardWorker(Arena& arena, const BackwardContext& context);

  // Gives RowSoftmaxes the strip's huge rows. All strips must be measured before any item runs.
  void measure(const Strip& strip, std::int64_t kv_head);
  void run(const BackwardItem& item, const UnitSums& sums, Notes& notes);

 private:
  struct PanelWork {
    alignas(kCacheLine) std::array<float, kMostPanelRows> lse;
    alignas(kCacheLine) std::array<float, kMostPanelRows> delta;
    std::array<float, kMostPanelRows> pivots;
    std::array<ExpSum, kMostPanelRows> measured;
    std::array<Query, kMostPanelRows> queries;
    Panel panel;
    bool packed;
    bool has_pivots;
    std::uint64_t live;    // A bit for each query whose lse is not -inf.
    std::uint64_t spoilt;  // And for each whose dO is not finite.
    PanelVisibility visibility;
    TileMask mask;
  };
  // Q or dO of a strip's panels, in both layouts.
  struct PackedRows {
    float* panels;
    float* summed;
    std::int64_t pitch;
    std::int64_t words;  // Of one panel, in either.
  };

  void run_strip(Span keys, const UnitSums& sums, float* query_sums, Notes& notes);
  void start_panels(const Strip& strip, bool only_huge);
  template <class Body>
  void for_tiles(Span keys, const Body& body);
  void prepare_panels(const KeyTile& tile);
  void pack_panel(std::int64_t index);
  std::uint64_t pack_rows(const PanelWork& work, const plan::Rows& rows, std::int64_t dim,
                          std::int64_t index, const PackedRows& to) const;
  std::uint64_t make_finite(RowList& rows, const std::byte** starts) const;
  void stage_tile(std::int64_t first_key, Span seen) const;
  void run_block(Span panels, std::int64_t first_key, const UnitSums& sums, float* query_sums,
                 Notes& notes);
  void run_panel(std::int64_t index, std::int64_t first_key, float* weights, float* gradients,
                 Notes& notes);
  ModTile mod_tile(const PanelWork& work, Span keys, std::int64_t first_key, float* scores) const;
  void compute_scores(std::int64_t index, std::int64_t first_key, float* scores);
  void subtract_pivots(const PanelWork& work, float* scores) const;
  void add_spoilt_d_outs(const PanelWork& work, const float* weights, Matrix sums) const;
  void write_queries(const float* sums) const;
  void write_keys(const plan::Rows& rows, Matrix sums, Span keys, std::int64_t dim,
                  float scale) const;

  const BackwardContext& context_;
  const plan::Problem& problem_;
  const plan::Backward& call_;
  const BackwardLoops& loops_;
  const BackwardSizes& sizes_;
  float scale_;

  std::int64_t request_ = 0;
  std::int64_t kv_head_ = 0;
  std::int64_t panel_count_ = 0;
  PanelWork* panels_;
  PackedRows queries_{};
  PackedRows d_outs_{};
  Matrix keys_;
  Matrix values_;
  Matrix summed_keys_;
  float* weights_;    // A tile for each panel of a block.
  float* gradients_;  // Likewise.
  float* spare_tile_;
  float* spare_rows_;
  std::byte* mod_scratch_;
  std::optional<ModBackward::Scratch> backward_scratch_;
};

}  // namespace flexattn::cpu
