#pragma once

// The kernel that makes dQ and the tables' gradients, and finds the mods' faults and the rows'
// corrections. It leaves both in the RowTerms, for the kernels that follow it.

#include "backward_tables.cuh"

namespace flexattn::cuda::kernel {

// From here on, the rounding of a float32 lse would show in the weights. At -1e9, which is how many
// models hide a row, nothing is left of the logarithm of its sum.
inline constexpr float kCoarseLse = kPrecise ? 0x1p8F : kSame<Element, F16> ? 0x1p11F : 0x1p14F;

class QuerySide {
 public:
  using Sums = GradientSums<Backward::kQueryColumns>;

  __forceinline__ QuerySide(const Context& context, const BackwardLaunch& backward, Shared& shared,
                            Sums::Archive& archive)
      : context_(context),
        backward_(backward),
        shared_(shared),
        item_(Item::fetch(context.launch, static_cast<int>(blockIdx.x))),
        walk_(item_.band),
        sums_(archive) {
    item_.band.heads = 1;  // As the host has it. Now the compiler knows.
    rows_ = RowPair::of(context.launch, item_, static_cast<int>(threadIdx.x / 32));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      terms_[r] = load<RowTerms>(item_.query_row(backward.row_terms, rows_[r]));
      coarse_[r] = counts(r) && fabsf(terms_[r].lse) >= kCoarseLse && !isnan(terms_[r].correction);
      terms_[r].correction = 0;  // The block of another piece may have left its own.
    }
  }

  __forceinline__ void run() {
    const Launch& launch = context_.launch;
    const bool hidden = (launch.stretches[item_.band.first_stretch].checks & kHidden) != 0;
    const bool wanted = backward_.d_q.data != nullptr || Backward::kTermCount > 0 ||
                        Config::kScoreFaults || Config::kMaskFaults;
    round_ = __syncthreads_or(coarse_[0] || coarse_[1]) ? Round::weights : Round::gradients;
#pragma unroll 1
    while (!hidden && (wanted || round_ == Round::weights)) {
      walk_ = Walk(item_.band);
      take_steps(launch, shared_, column(), *this);
      if (round_ == Round::weights) {
        find_corrections();
        round_ = Round::gradients;
      } else if (round_ == Round::again || __syncthreads_and(is_finite(0) & is_finite(1))) {
        break;
      } else {
        sums_.clear();
        round_ = Round::again;
      }
    }
    if constexpr (Config::kScoreFaults || Config::kMaskFaults) {
      spoil_faulty_terms();
    }
    Targets targets;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool written = rows_[r].real && backward_.d_q.data != nullptr;
      targets.rows[r] = written ? item_.query_row(backward_.d_q, rows_[r]) : nullptr;
      targets.zero[r] = !counts(r);
    }
    sums_.store(backward_.d_q, targets, column(), launch.qk_dim, launch.scale);
  }

  __forceinline__ bool done() const { return walk_.done(); }
  __forceinline__ Tile take() { return walk_.take(context_.launch); }

  __forceinline__ void stage_own(int first, Factors& to) const {
    stage_query_side(context_.launch, backward_, item_, first, to);
  }
  __forceinline__ void stage_other(Tile tile, int /*turn*/, int first, Factors& to) const {
    stage_key_side(context_.launch, item_, tile.key, first, to);
  }
  __forceinline__ void look(Tile tile, int /*turn*/) {
    visible_ = work_out_visible(context_, item_, rows_, tile);
  }
  static __forceinline__ void await(int /*turn*/) {
    await_copies();
    __syncthreads();
  }

  __forceinline__ void add(Tile tile, int /*turn*/, Factors& keys, Scores& scores,
                           Scores& gradients) {
    const Launch& launch = context_.launch;
    Faults faults;
    WarpPairs& pairs = reinterpret_cast<WarpPairs*>(&shared_ + 1)[threadIdx.x / 32];
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      const int n = i / 2;
      const int r = i % 2;
      const int at = element_of(n, r);
      const Pair pair =
          weigh_pair(launch, context_.score_mod, item_, rows_[r], i64{tile.key} + column_of(n),
                     scores[at], gradients[at], terms_[r]);
      faults.note(r, pair.fault, shows(visible_, n, r));
      scores[at] = pair.weight;
      gradients[at] = pair.spread * pair.slope;
      if constexpr (Backward::kTermCount > 0) {
        const float weight = pair.fault != 0 ? not_a_number() : pair.weight;
        const bool adds = counts(r) && shows(visible_, n, r) && weight != 0;
        pairs[threadIdx.x % 32 / 4 + 8 * r][column_of(n)] = {pair.score,
                                                             adds ? weight * pair.spread : 0};
      }
    }
    apply_weights(tile.checks != 0, visible_, scores, gradients);
    if (round_ == Round::weights) {
      return add_weights(scores);
    }
    faulty_ |= visible_.faulty | (Config::kScoreFaults ? faults.report(launch, rows_) : 0);
    spoil_rows(faulty_, gradients);
    char* const k = columns_from<kQkWidth>(keys.qk, column());
    if (round_ == Round::again) {
      sums_.take_non_finite(gradients, k);
    }
    sums_.start(gradients, k);
    sums_.finish();
    if (Backward::kTermCount > 0 && column() == 0 && round_ == Round::gradients) {
      __syncwarp();
      add_terms<0, Backward::kTermCount>(launch, context_.score_mod, item_, tile.key, pairs,
                                         backward_.table_sums);
    }
  }

 private:
  // A walk over the keys. Most blocks take only the second.
  enum class Round { weights, gradients, again };

  static __forceinline__ int column() {
    return static_cast<int>(blockIdx.y) * Backward::kQueryColumns;
  }

  // What another row computes stays in its own sums, which are dropped.
  __forceinline__ bool counts(int r) const { return rows_[r].real && terms_[r].lse != -infinity(); }

  __forceinline__ bool is_finite(int r) const { return !counts(r) || sums_.is_finite(r); }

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

  __forceinline__ void find_corrections() {
    const View& sinks = context_.launch.sinks;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowTerms& terms = terms_[r];
      float total = sum_over_lanes<4>(totals_[r]);
      if (sinks.data != nullptr) {
        total += expf(load_float(row_of(sinks, 0, rows_[r].head, 0), sinks.format) - terms.lse);
      }
      // More than rounding can explain means that the lse also covers another call's keys.
      const float correction = -log2f(total);
      if (coarse_[r] && fabsf(correction) < 0x1p-20F * fabsf(terms.lse)) {
        terms.correction = correction;
        stored_terms(r).correction = correction;
      }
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
  Shared& shared_;
  Item item_;
  Walk walk_;
  RowPair rows_;
  RowTerms terms_[2];
  bool coarse_[2];
  Visible visible_;
  Round round_ = Round::gradients;
  float totals_[2] = {};  // Of the thread's weights, in the first round.
  float carries_[2] = {};
  u32 faulty_ = 0;  // A bit for each row.
  Sums sums_;
};

// Block (x, y) takes the x-th Work and the y-th piece of dQ's columns. With tables, the pairs of
// its four warps follow `Shared`.
extern "C" __global__ void __launch_bounds__(kBackwardThreads, 2)
    query_gradients(const __grid_constant__ Launch launch,
                    const __grid_constant__ BackwardLaunch backward,
                    const __grid_constant__ ScoreMod score_mod,
                    const __grid_constant__ MaskMod mask_mod) {
  extern __shared__ __align__(1024) char memory[];
  const Context context = {launch, score_mod, mask_mod};
  QuerySide::Sums::Archive archive;
  QuerySide(context, backward, *reinterpret_cast<Shared*>(memory), archive).run();
}

}  // namespace flexattn::cuda::kernel
