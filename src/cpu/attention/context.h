#pragma once

// What a kernel is given to run one work item.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "cpu/attention/byte_choice.h"
#include "cpu/attention/dropout.h"
#include "cpu/attention/negligible.h"
#include "cpu/attention/selected_blocks.h"
#include "cpu/engines/prefill_products.h"
#include "cpu/mods/mod.h"
#include "plan/listing.h"
#include "plan/problem.h"
#include "plan/work.h"

namespace flexattn::cpu {

inline std::int64_t padded_v_dim(const plan::Problem& problem) {
  return round_up(problem.v_dim, kRowPadding);
}

// A partial slot is the unnormalised output, then the shift, the sum of the weights, the largest
// score and the sum for the lse.
inline std::int64_t partial_floats(const plan::Problem& problem) {
  return padded_v_dim(problem) + kMostLanes;
}

// Makes it that of a row that has seen no key.
inline void clear_slot(const plan::Problem& problem, float* slot) {
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  std::ranges::copy(std::array{kNone, 0.0F, kNone, 0.0F}, slot + padded_v_dim(problem));
}

Operands operands_of(const plan::Problem& problem, const Execution& execution);

// The decode kernels for panels of so many rows.
struct Decoders {
  Decoders() = default;
  Decoders(const Operands& operands, std::int64_t panel_rows);

  std::int64_t rows = 0;
  const KeyDecoder* keys = nullptr;
  const ValueDecoder* values = nullptr;
};

// Shared by all threads of a run.
struct Context {
  const plan::Problem& problem;
  const plan::Listing& listing;
  std::span<const plan::Merge> merges;
  std::span<const std::int64_t> part_slots;
  const plan::Arguments& arguments;
  const Operands& operands;
  const ScoreProduct& score_product;
  const ValueProduct& value_product;
  const ByteChoice& bytes;
  const Prepared* prepared;
  const Decoders& usual_decoders;  // Those of the first item, which most others share.
  const Negligible& negligible;
  const SelectedBlocks& selected;
  BoundMod mask_mod = {};
  BoundMod score_mod = {};
  // Whether a pass over the tile, with the score mod if there is one, applies the scale. Otherwise
  // the softmax does, for free, which needs a positive scale of ordinary size.
  bool rewrites_scores = false;
  float softmax_scale = 1;
  float shift_slack = 0;      // How far the largest score may rise above the softmax's shift.
  float* partials = nullptr;  // The schedule's partial slots, each of partial_floats().

  bool wants_lse() const { return arguments.lse.data != nullptr; }

  Exponential exponential() const {
    if (operands.precision() != DType::bf16) {
      return Exponential::fine;
    }
    return wants_lse() && !arguments.dropout.defined() ? Exponential::both : Exponential::coarse;
  }

  // Dropout takes the sums, as the engine's would lack the dropped weights.
  void sum_and_drop(const ModTile& tile, const Weighing& weighing) const {
    dropout_loops(operands.isa).sum_and_hide(problem, arguments.dropout, tile, weighing);
  }

  // The score mod, or the plain scale. `visible` is as in BoundMod.
  void rewrite_scores(const ModTile& tile, const std::uint64_t* visible, std::byte* scratch) const;
};

}  // namespace flexattn::cpu
