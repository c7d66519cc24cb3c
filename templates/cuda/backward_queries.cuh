#pragma once

// The kernel that makes dQ and the tables' gradients, and finds the mods' faults.

#include "backward_tables.cuh"

namespace flexattn::cuda::kernel {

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
    }
  }

  __forceinline__ void run() {
    const Launch& launch = context_.launch;
    if ((launch.stretches[item_.band.first_stretch].checks & kHidden) == 0) {
      take_steps(launch, shared_, column(), *this);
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
  static __forceinline__ void await(int /*turn*/, Factors& /*factors*/) {
    await_copies();
    __syncthreads();
  }

  __forceinline__ void add(Tile tile, int /*turn*/, const Factors& keys, Scores& scores,
                           Scores& gradients) {
    const Launch& launch = context_.launch;
    if (ScoreMod::kCanFault && launch.check_score) {
      find_faults(tile, scores);
    }
    WarpPairs& pairs = reinterpret_cast<WarpPairs*>(&shared_ + 1)[threadIdx.x / 32];
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      const int n = i / 2;
      const int r = i % 2;
      const int at = element_of(n, r);
      const Pair pair =
          weigh_pair(launch, context_.score_mod, item_, rows_[r], i64{tile.key} + column_of(n),
                     scores[at], gradients[at], terms_[r]);
      scores[at] = pair.weight;
      gradients[at] = pair.spread * pair.slope;
      if constexpr (Backward::kTermCount > 0) {
        const bool adds = counts(r) && shows(visible_, n, r) && pair.weight != 0;
        pairs[threadIdx.x % 32 / 4 + 8 * r][column_of(n)] = {pair.score,
                                                             adds ? pair.weight * pair.spread : 0};
      }
    }
    apply_weights(tile.checks != 0, visible_, scores, gradients);
    sums_.start(gradients, columns_from<kQkWidth>(keys.qk, column()));
    sums_.finish();
    if (Backward::kTermCount > 0 && column() == 0) {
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

  __forceinline__ void find_faults(Tile tile, const Scores& products) const {
    const Launch& launch = context_.launch;
    const Indexed indexed(products);
    report_faults(launch, rows_, visible_, [&](int n, int r) {
      const float score = __fmul_rn(indexed[element_of(n, r)], launch.scale);
      return at_pair<ScoreMod>(launch, item_, rows_[r], i64{tile.key} + column_of(n),
                               [&](auto... at) { return context_.score_mod.fault(score, at...); });
    });
  }

  const Context& context_;
  const BackwardLaunch& backward_;
  Shared& shared_;
  Item item_;
  Walk walk_;
  RowPair rows_;
  RowTerms terms_[2];
  Visible visible_;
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
