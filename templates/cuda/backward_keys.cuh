#pragma once

// The Side that makes dK and dV. Its matrices have keys as rows and queries as columns, so its
// weights are the first operand of a product as they are.

#include "backward_outlets.cuh"

namespace flexattn::cuda::kernel {

using KeySums = GradientSums<(kQkWidth < Backward::kKeyColumns ? kQkWidth : Backward::kKeyColumns)>;
using ValueSums = GradientSums<(kVWidth < Backward::kKeyColumns ? kVWidth : Backward::kKeyColumns)>;

template <bool kCareful>
class KeySide {
 public:
  using Walk = QueryWalk;
  using Scratch = Transposer;  // In shared memory.
  struct Archives {
    KeySums::Archive keys;
    ValueSums::Archive values;
  };

  __forceinline__ KeySide(const Context& context, const BackwardLaunch& backward,
                          const Assignment& assignment, Scratch& scratch, Archives& archives,
                          const Factors* /*own*/)
      : context_(context),
        backward_(backward),
        assignment_(assignment),
        transposer_(scratch),
        d_k_(archives.keys),
        d_v_(archives.values) {
    if constexpr (kCareful) {  // Which leaves less to compile.
      end_segment();
    }
  }

  static __forceinline__ bool takes_steps() { return true; }

  __forceinline__ void end_segment() {
    d_k_.put_away();
    d_v_.put_away();
  }

  __forceinline__ void look(const Step& step, int checks) {
    visible_ = ~0U;
    if (is_marked(checks)) {
      visible_ = mark_of(backward_, checks).by_keys[group_thread()];
    } else if (checks != 0) {
      const Item item = step.tile.item(context_.launch);
      const RowPair rows = RowPair::of(context_.launch, item, 4 * step.slab + group_warp());
      visible_ = transposer_.transpose(
          work_out_visible<false>(context_, item, rows, {first_key(), checks}));
    }
  }

  __forceinline__ void draw(const Step& step, Factors& queries) {
    if constexpr (Config::kDrops) {
      const Launch& launch = context_.launch;
      const Item item = step.tile.item(launch);
      const u32 words[2] = {key_word(launch, item, first_key() + own_row(0)),
                            key_word(launch, item, first_key() + own_row(1))};
      dropped_ = {};
#pragma unroll
      for (int i = 0; i < 2 * kRowScores; ++i) {
        dropped_.draw(launch, i / 2, i % 2, queries.salts()[column_of(i / 2)], words[i % 2]);
      }
    }
  }

  template <class Await>
  __forceinline__ void add(const Step& step, int checks, Factors& queries, Scores& scores,
                           Scores& gradients, const Await& await) {
    const Launch& launch = context_.launch;
    const Item item = step.tile.item(launch);
    if constexpr (!kCorrects) {
      uncorrected_ |= is_coarse_lse(queries.terms[group_thread() % kSquareSide].lse);
    }
#pragma unroll
    for (int n = 0; n < kRowScores && kCareful; ++n) {
      visible_ &= is_dropped(queries.terms[column_of(n)]) ? ~(0x10001U << n) : ~0U;
    }
    const auto weigh = [&](int n, int r) {
      const RowTerms& terms = queries.terms[column_of(n)];
      const Row row = item.row(launch, step.slab * kSquareSide + column_of(n));
      Pair pair = weigh_pair<kCareful>(launch, context_.score_mod, item, row,
                                       first_key() + own_row(r), scores[element_of(n, r)], terms);
      pair.weight *= kCorrects && (!kCareful || pair.weight != 0) ? terms.correction : 1;
      return pair;
    };
    const auto spread = [&](int n, int r, const Pair& /*pair*/) {
      return fmaf(dropped_.unless(n, r, gradients[element_of(n, r)]), dropout_factor(launch),
                  queries.terms[column_of(n)].common);
    };
    take_pairs<kCareful>(kCareful || checks != 0, visible_, scores, gradients, weigh, spread,
                         await);
    dropped_.clear<kCareful>(scores);
    char* const d_out = columns_from<kVWidth>(queries.values, column());
    char* const q = columns_from<kQkWidth>(queries.qk, column());
    if constexpr (kCareful) {
      d_v_.take_non_finite(scores, d_out);
      d_k_.take_non_finite(gradients, q);
    }
    d_v_.start(scores, d_out);
    d_k_.start(gradients, q);
    d_v_.finish();
    d_k_.finish();
  }

  __forceinline__ void finish() {
    const Launch& launch = context_.launch;
    d_k_.gather();
    d_v_.gather();
    // An element of dO that is not finite reaches every key's dV, whatever its weight.
    const bool stands =
        kCareful || !uncorrected_ & d_k_.is_finite(0) & d_k_.is_finite(1) & d_v_.is_finite(0);
    deliver<true>(launch, backward_, assignment_, key_outlet(launch, backward_), column(), d_k_);
    deliver<true>(launch, backward_, assignment_, value_outlet(launch, backward_), column(), d_v_);
    if (!kCareful && any_in_group(!stands)) {
      leave_to_careful(backward_, assignment_.share, false);
    }
  }

  // The first of the gradients' columns that it makes.
  __forceinline__ int column() const {
    constexpr bool kWhole =
        !kPieces && kQkWidth <= Backward::kKeyColumns && kVWidth <= Backward::kKeyColumns;
    return kWhole ? 0 : assignment_.share.piece * Backward::kKeyColumns;
  }

 private:
  // Without a mod, a coarse lse is rare enough to be left to the careful kernel.
  static constexpr bool kCorrects = kCareful || ScoreMod::kDefined;

  __forceinline__ int first_key() const {
    return assignment_.own.key + assignment_.share.slab * kSquareSide;
  }

  const Context& context_;
  const BackwardLaunch& backward_;
  const Assignment& assignment_;
  Transposer& transposer_;
  u32 visible_;
  Dropped dropped_;
  bool uncorrected_ = false;
  KeySums d_k_;
  ValueSums d_v_;
};

}  // namespace flexattn::cuda::kernel
