#pragma once

// One thread's part of the backward pass: strips of queries against tiles of keys.

#include <cstddef>
#include <cstdint>

#include "cpu/attention/add_order.h"
#include "cpu/attention/backward_schedule.h"
#include "cpu/attention/backward_scratch.h"
#include "cpu/attention/dropout.h"
#include "cpu/attention/negligible.h"
#include "cpu/attention/observer.h"
#include "cpu/attention/row_softmaxes.h"
#include "cpu/attention/tile_walker.h"
#include "cpu/engines/backward_loops.h"
#include "cpu/mods/backward.h"
#include "plan/listing.h"

namespace flexattn::cpu {

// Shared by all threads of a call.
struct BackwardContext {
  const plan::Problem& problem;
  const plan::Backward& call;
  const plan::Listing& listing;
  const BackwardSchedule& schedule;
  const BackwardLoops& loops;
  const BackwardSizes& sizes;
  RowSoftmaxes& softmaxes;
  const Negligible& negligible;
  const SelectedBlocks& selected;
  const DropoutLoops& dropout;
  BoundMod mask_mod = {};
  BoundMod score_mod = {};
  const ModBackward* mod_backward = nullptr;  // Null if it would do nothing.
  RunObserver* observer = nullptr;
};

// delta[i] = dO . O - dlse
void compute_deltas(const BackwardContext& context, const Panel& panel, float* deltas);

class BackwardWorker {
 public:
  BackwardWorker(const BackwardContext& context, const BackwardScratch& scratch);

  // Gives RowSoftmaxes the block's huge rows. All blocks must be measured before any item runs.
  void measure(const QueryBlock& block);
  void run_whole(const SumGroup& group);
  void run_in_order(const BackwardItem& item, const AddOrder& order, const KeySums& sums,
                    Notes& notes);

 private:
  using PanelWork = BackwardScratch::PanelWork;
  using PackedRows = BackwardScratch::PackedRows;

  void clear_sums(const SumGroup& group, const KeySums& sums) const;
  void write_sums(const SumGroup& group, const KeySums& sums) const;
  void measure_strip(const QueryBlock& strip);
  template <class TokenOf>
  void start_panels(const QueryBlock& strip, std::int64_t count, const TokenOf& token_of,
                    bool only_huge);
  void start_strip(const QueryBlock& strip, bool only_huge);
  void clear_query_sums() const;
  void drop_negligible(std::int64_t index);
  template <class Body>
  void for_tiles(Span keys, const Body& body);
  template <class Body>
  void run_strip(const QueryBlock& strip, const Body& body);
  template <class Body>
  void run_regrouped(const QueryBlock& block, const Body& body);
  template <class Take>
  void for_query_sums(const Take& take) const;
  void write_query(const float* sums, std::int64_t head, std::int64_t token) const;
  void prepare_panels(const KeyTile& tile);
  void pack_panel(std::int64_t index);
  std::uint64_t pack_rows(const PanelWork& work, const plan::Rows& rows, std::int64_t dim,
                          std::int64_t index, const PackedRows& to) const;
  std::uint64_t make_finite(RowList& rows, const std::byte** starts) const;
  void stage_tile(std::int64_t first_key, Span seen) const;
  void run_block(Span panels, std::int64_t first_key, const KeySums& sums, Notes& notes);
  void run_panel(std::int64_t index, std::int64_t first_key, float* weights, float* gradients,
                 Notes& notes);
  ModTile mod_tile(const PanelWork& work, Span keys, std::int64_t first_key, float* scores) const;
  void compute_scores(std::int64_t index, std::int64_t first_key, float* scores);
  void drop(const PanelWork& work, std::int64_t first_key, float* tile) const;
  void subtract_pivots(const PanelWork& work, float* scores) const;
  void add_spoilt_d_outs(const PanelWork& work, const float* weights, Matrix sums) const;
  void write_keys(const plan::Rows& rows, Matrix sums, std::int64_t keys, std::int64_t dim,
                  float scale) const;

  const BackwardContext& context_;
  const plan::Problem& problem_;
  const plan::Backward& call_;
  const BackwardLoops& loops_;
  const BackwardSizes& sizes_;
  const BackwardScratch& scratch_;
  float scale_;

  std::int64_t request_ = 0;
  std::int64_t kv_head_ = 0;
  std::int64_t panel_count_ = 0;
};

}  // namespace flexattn::cpu
