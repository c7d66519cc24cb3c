#pragma once

// The Side that makes dQ and the tables' gradients, and finds the mods' faults and the rows'
// corrections. It leaves both in the RowTerms, for the kernels that follow it.

#include "backward_outlets.cuh"
#include "backward_tables.cuh"

namespace flexattn::cuda::kernel {

using QuerySums = GradientSums<kQkWidth>;

template <bool kCareful>
class QuerySide {
 public:
  using Walk = KeyWalk;
  struct Scratch {
    TablePair pairs[Backward::kTermCount > 0 ? kSquareSide : 1][kSquareSide];
  };
  using Archives = QuerySums::Archive;

  // `own` has the rows' terms, unless it is null.
  __forceinline__ QuerySide(const Context& context, const BackwardLaunch& backward,
                            const Assignment& assignment, Scratch& scratch, Archives& archive,
                            const Factors* own)
      : context_(context),
        backward_(backward),
        assignment_(assignment),
        scratch_(scratch),
        item_(assignment.own.item(context.launch)),
        rows_(RowPair::of(context.launch, item_, warp())),
        salts_(Salts::of(context.launch, item_, rows_)),
        sums_(archive) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      terms_[r] = own != nullptr  ? own->terms[own_row(r)]
                  : rows_[r].real ? stored_terms(r)
                                  : dropped_terms();
      coarse_[r] = is_coarse_lse(terms_[r].lse) && !isnan(terms_[r].correction);
      terms_[r].correction = 1;  // Another share of these rows may have left its own.
    }
    any_coarse_ = any_in_group(coarse_[0] || coarse_[1]);
    if constexpr (kCareful) {  // Which leaves less to compile.
      end_segment();
    }
  }

  __forceinline__ bool takes_steps() const {
    const bool wanted = backward_.d_q.data != nullptr || Backward::kTermCount > 0 ||
                        Config::kScoreFaults || Config::kMaskFaults;
    return kCareful || (wanted && !any_coarse_);
  }

  // Before its own steps, a careful Side with a coarse lse takes all those of its work, only to add
  // up their weights.
  __forceinline__ void begin_carefully(bool adds_terms) {
    adds_terms_ = adds_terms;
    weighs_ = any_coarse_;
  }
  __forceinline__ bool weighs() const { return kCareful && weighs_; }

  __forceinline__ void end_weighing() {
    const View& sinks = context_.launch.sinks;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowTerms& terms = terms_[r];
      float total = sum_over_lanes<4>(totals_[r]);
      if (sinks.data != nullptr) {
        total += expf(load_float(row_of(sinks, 0, rows_[r].head, 0), sinks.format) - terms.lse);
      }
      // More than rounding can explain means that the lse also covers another call's keys.
      if (coarse_[r] && fabsf(logf(total)) < 0x1p-20F * fabsf(terms.lse)) {
        terms.correction = stored_terms(r).correction = 1 / total;
      }
    }
    weighs_ = false;
  }

  __forceinline__ void end_segment() { sums_.put_away(); }

  __forceinline__ void look(const Step& step, int checks) {
    visible_ = ~0U;
    if (is_marked(checks)) {
      const SquareMark& mark = mark_of(backward_, checks);
      visible_ = mark.by_queries[group_thread()];
      faulty_ |= Config::kMaskFaults ? mark.faulty[group_thread()] : 0;
    } else if (checks != 0) {
      const Visible visible = work_out_visible(context_, item_, rows_, {first_key(step), checks});
      visible_ = joined(visible);
      faulty_ |= visible.faulty;
    }
  }

  __forceinline__ void draw(const Step& step, Factors& /*keys*/) {
    if constexpr (Config::kDrops) {
      const KeyWords words(context_.launch, item_, first_key(step));
      dropped_ = {};
#pragma unroll
      for (int n = 0; n < kRowScores; ++n) {
        const u32 word = words.of_column(n);
        dropped_.draw(context_.launch, n, 0, salts_.rows[0], word);
        dropped_.draw(context_.launch, n, 1, salts_.rows[1], word);
      }
    }
  }

  template <class Await>
  __forceinline__ void add(const Step& step, int checks, Factors& keys, Scores& scores,
                           Scores& gradients, const Await& await) {
    const Launch& launch = context_.launch;
    const int key = first_key(step);
    const Indexed products(scores);
    Faults faults;
    const auto weigh = [&](int n, int r) {
      Pair pair =
          weigh_pair<kCareful>(launch, context_.score_mod, item_, rows_[r], i64{key} + column_of(n),
                               scores[element_of(n, r)], terms_[r]);
      faults.note(n, r, pair.fault);
      pair.weight *= kCareful ? terms_[r].correction : 1;
      return pair;
    };
    const auto spread = [&](int n, int r, const Pair& pair) {
      const float sum = fmaf(dropped_.unless(n, r, gradients[element_of(n, r)]),
                             dropout_factor(launch), terms_[r].common);
      if constexpr (Backward::kTermCount > 0) {
        const float weight = pair.fault != 0 ? not_a_number() : pair.weight;
        const bool adds = counts(r) && shows(split(visible_), n, r) && weight != 0;
        scratch_.pairs[own_row(r)][column_of(n)] = {pair.score, adds ? weight * sum : 0};
      }
      return sum;
    };
    take_pairs<kCareful>(checks != 0, visible_, scores, gradients, weigh, spread, await);
    if (weighs()) {
      return add_weights(scores);
    }
    faulty_ |=
        faults.report_scores(context_, item_, rows_, key, split(visible_), products, launch.scale);
    spoil_rows(faulty_, gradients);
    if constexpr (kCareful) {
      sums_.take_non_finite(gradients, keys.qk);
    }
    sums_.start(gradients, keys.qk);
    sums_.finish();
    if (Backward::kTermCount > 0 && column() == 0 && adds_terms_) {
      __syncwarp();
      const WarpPairs pairs = {scratch_.pairs + 16 * group_warp(), 16 * warp(), key};
      add_terms<0, Backward::kTermCount>(launch, context_.score_mod, item_, pairs,
                                         backward_.table_sums);
      __syncwarp();
    }
  }

  __forceinline__ void finish() {
    const Launch& launch = context_.launch;
    if constexpr (Config::kScoreFaults || Config::kMaskFaults) {
      spoil_faulty_terms();
    }
    sums_.gather();
    // What a row that does not count computes stays in its own sums.
    sums_.keep_rows(counts(0), counts(1));
    const bool stands = kCareful || sums_.is_finite(0) & sums_.is_finite(1);
    deliver<false>(launch, backward_, assignment_, query_outlet(launch, backward_), column(),
                   sums_);
    if (!kCareful && any_in_group(any_coarse_ || !stands)) {
      leave_to_careful(backward_, assignment_.share, any_coarse_);
    }
  }

  // The first of the gradient's columns that it makes.
  __forceinline__ int column() const { return kPieces ? assignment_.share.piece * kQkWidth : 0; }

 private:
  static __forceinline__ int first_key(const Step& step) {
    return step.tile.key + step.slab * kSquareSide;
  }

  // Within the band.
  __forceinline__ int warp() const { return 4 * assignment_.share.slab + group_warp(); }

  __forceinline__ bool counts(int r) const { return !is_dropped(terms_[r]); }

  __forceinline__ RowTerms& stored_terms(int r) const {
    return *reinterpret_cast<RowTerms*>(item_.query_row(backward_.row_terms, rows_[r]));
  }

  __forceinline__ void add_weights(const Scores& weights) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = 0;
#pragma unroll
      for (int n = 0; n < kRowScores; ++n) {
        sum += weights[element_of(n, r)];
      }
      carries_[r] += sum;
      add_carrying(totals_[r], carries_[r]);
    }
  }

  __forceinline__ void spoil_faulty_terms() {
    faulty_ |= __shfl_xor_sync(kAllLanes, faulty_, 1);
    faulty_ |= __shfl_xor_sync(kAllLanes, faulty_, 2);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if ((faulty_ >> r & 1) != 0) {
        terms_[r] = stored_terms(r) = spoiled_terms();
      }
    }
  }

  const Context& context_;
  const BackwardLaunch& backward_;
  const Assignment& assignment_;
  Scratch& scratch_;
  Item item_;
  RowPair rows_;
  Salts salts_;
  RowTerms terms_[2];
  u32 visible_;
  Dropped dropped_;
  u32 faulty_ = 0;  // A bit for each row.
  bool coarse_[2];
  bool any_coarse_;  // In the slab.
  bool adds_terms_ = true;
  bool weighs_ = false;
  float totals_[2] = {};  // Of the thread's weights.
  float carries_[2] = {};
  QuerySums sums_;
};

}  // namespace flexattn::cuda::kernel
