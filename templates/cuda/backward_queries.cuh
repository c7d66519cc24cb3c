#pragma once

// The kernel that makes dQ and the tables' gradients, and finds the mods' faults and the rows'
// corrections. It leaves both in the RowTerms, for the kernels that follow it.

#include "backward_tables.cuh"

namespace flexattn::cuda::kernel {

using QuerySums = GradientSums<Backward::kQueryColumns>;

// What the first walk leaves to a careful one.
enum class Rest { nothing, queries, everything };

template <bool kCareful>
class QuerySide {
 public:
  __forceinline__ QuerySide(const Context& context, const BackwardLaunch& backward, Shared& shared,
                            QuerySums::Archive& archive, Rest rest)
      : context_(context),
        backward_(backward),
        shared_(shared),
        item_(Item::fetch(context.launch, static_cast<int>(blockIdx.x))),
        walk_(item_.band),
        sums_(archive),
        adds_terms_(rest == Rest::everything) {
    if constexpr (kCareful) {  // Which leaves less to compile.
      sums_.open_archive();
    }
    item_.band.heads = 1;  // As the host has it. Now the compiler knows.
    rows_ = RowPair::of(context.launch, item_, static_cast<int>(threadIdx.x / 32));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      terms_[r] = load<RowTerms>(item_.query_row(backward.row_terms, rows_[r]));
    }
  }

  __forceinline__ Rest run() {
    const Launch& launch = context_.launch;
    const bool hidden = (launch.stretches[item_.band.first_stretch].checks & kHidden) != 0;
    const bool wanted = backward_.d_q.data != nullptr || Backward::kTermCount > 0 ||
                        Config::kScoreFaults || Config::kMaskFaults;
    const bool coarse = in_any_thread(is_coarse(0) || is_coarse(1));
    if constexpr (kCareful) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        coarse_[r] = is_coarse(r);
        terms_[r].correction = 1;  // Another piece's block may have left its own.
      }
#pragma unroll 1
      for (weighs_ = coarse; !hidden; weighs_ = false) {
        walk_ = Walk(item_.band);
        take_steps(launch, shared_, column(), *this);
        if (!weighs_) {
          break;
        }
        find_corrections();
      }
    } else if (coarse) {
      return Rest::everything;
    } else if (wanted && !hidden) {
      take_steps(launch, shared_, column(), *this);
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
    const bool stands = kCareful || is_finite(0) & is_finite(1);
    sums_.store(backward_.d_q, targets, column(), launch.qk_dim, launch.scale);
    return in_any_thread(!stands) ? Rest::queries : Rest::nothing;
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
    const Indexed products(scores);
    Faults faults;
    WarpPairs& pairs = reinterpret_cast<WarpPairs*>(&shared_ + 1)[threadIdx.x / 32];
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      const int n = i / 2;
      const int r = i % 2;
      const int at = element_of(n, r);
      Pair pair =
          weigh_pair<kCareful>(launch, context_.score_mod, item_, rows_[r],
                               i64{tile.key} + column_of(n), scores[at], gradients[at], terms_[r]);
      faults.note(n, r, pair.fault);
      if constexpr (kCareful) {
        pair.weight *= terms_[r].correction;
      }
      scores[at] = pair.weight;
      gradients[at] = pair.spread * pair.slope;
      if constexpr (Backward::kTermCount > 0) {
        const float weight = pair.fault != 0 ? not_a_number() : pair.weight;
        const bool adds = counts(r) && shows(visible_, n, r) && weight != 0;
        pairs[threadIdx.x % 32 / 4 + 8 * r][column_of(n)] = {pair.score,
                                                             adds ? weight * pair.spread : 0};
      }
    }
    apply_weights<kCareful>(tile.checks != 0, visible_, scores, gradients);
    if (kCareful && weighs_) {
      return add_weights(scores);
    }
    faulty_ |= visible_.faulty | faults.report_scores(context_, item_, rows_, tile.key, visible_,
                                                      products, launch.scale);
    spoil_rows(faulty_, gradients);
    char* const k = columns_from<kQkWidth>(keys.qk, column());
    if constexpr (kCareful) {
      sums_.take_non_finite(gradients, k);
    }
    sums_.start(gradients, k);
    sums_.finish();
    if (Backward::kTermCount > 0 && column() == 0 && adds_terms_) {
      __syncwarp();
      add_terms<0, Backward::kTermCount>(launch, context_.score_mod, item_, tile.key, pairs,
                                         backward_.table_sums);
    }
  }

 private:
  static __forceinline__ int column() {
    return static_cast<int>(blockIdx.y) * Backward::kQueryColumns;
  }

  // What another row computes stays in its own sums, which are dropped.
  __forceinline__ bool counts(int r) const { return rows_[r].real && terms_[r].lse != -infinity(); }

  __forceinline__ bool is_finite(int r) const { return !counts(r) || sums_.is_finite(r); }

  __forceinline__ bool is_coarse(int r) const {
    return rows_[r].real && is_coarse_lse(terms_[r].lse) && !isnan(terms_[r].correction);
  }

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
      if (coarse_[r] && fabsf(logf(total)) < 0x1p-20F * fabsf(terms.lse)) {
        terms.correction = stored_terms(r).correction = 1 / total;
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
  Visible visible_;
  bool coarse_[2] = {};
  bool weighs_ = false;   // This walk only adds up the weights.
  float totals_[2] = {};  // Of the thread's weights.
  float carries_[2] = {};
  u32 faulty_ = 0;  // A bit for each row.
  QuerySums sums_;
  bool adds_terms_;
};

// With narrow heads the first walk needs few enough registers for a third block.
inline constexpr int kQueryBlocks =
    !kPrecise && kQkWidth <= 64 && kVWidth <= 64 && Backward::kTermCount == 0 ? 3 : 2;

// Block (x, y) takes the x-th Work and the y-th piece of dQ's columns. With tables, the pairs of
// its four warps follow `Shared`.
extern "C" __global__ void __launch_bounds__(kBackwardThreads, kQueryBlocks)
    query_gradients(const __grid_constant__ Launch launch,
                    const __grid_constant__ BackwardLaunch backward,
                    const __grid_constant__ ScoreMod score_mod,
                    const __grid_constant__ MaskMod mask_mod) {
  extern __shared__ __align__(1024) char memory[];
  const Context context = {launch, score_mod, mask_mod};
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  QuerySums::Archive archive;
  const Rest rest = QuerySide<false>(context, backward, shared, archive, Rest::everything).run();
  if (rest != Rest::nothing) {
    QuerySide<true>(context, backward, shared, archive, rest).run();
  }
}

}  // namespace flexattn::cuda::kernel
