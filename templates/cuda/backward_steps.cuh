#pragma once

// What the two backward kernels share. A block owns 64 rows of one side, the queries or the keys,
// and steps through tiles of the other side. Its own side gives the rows of each matrix.
//
// Zero times infinity or NaN is NaN, so a hidden pair can spoil a product. A block whose sums come
// out other than finite takes its steps again, carefully: see GradientSums::take_non_finite. That
// is a second copy of the code, since the first has no register to spare.

#include "backward_products.cuh"

namespace flexattn::cuda::kernel {

// Heads that are too wide for shared memory come in pieces, and then no tile stays or comes early.
inline constexpr bool kPieces = Backward::kPieces;

// One side's factors: of the scores, Q or K, and of the weights' gradients, dO or V.
struct Factors {
  char qk[tile_bytes(kTileSide, kQkWidth)];
  char values[tile_bytes(kTileSide, kVWidth)];
};

// Steps take turns at each array's first index.
struct Shared {
  Factors own;
  Factors others[kPieces ? 1 : 2];
  RowTerms terms[2][kTileSide];
  unsigned short visible[2][kTileSide][4];  // The bits that each lane of a query's quad found.
};
static_assert(sizeof(Shared) == Backward::kSharedBytes);

// The columns from `column` on of a tile, for a product with weights. Past its width there are none
// to be stored, so any will do.
template <int kWidth>
__forceinline__ char* columns_from(char* tile, int column) {
  return kPieces || column >= kWidth ? tile : tile + tile_bytes(kTileSide, column);
}

template <class Source, int kWidth>
using TileStager = Stager<Source, kTileSide, kWidth, kBackwardThreads>;

__forceinline__ void stage_query_side(const Launch& launch, const BackwardLaunch& backward,
                                      const Item& item, int column, Factors& to) {
  const TileStager<Query, kQkWidth> queries(to.qk, launch.q, column, launch.qk_dim);
  const TileStager<Upstream, kVWidth> d_out(to.values, backward.d_out, column, launch.v_dim);
  const Row row = item.row(launch, queries.own_row());
  queries.stage<false>({row.real ? item.query_row(launch.q, row) : nullptr});
  d_out.stage<false>({row.real ? item.query_row(backward.d_out, row) : nullptr});
}

__forceinline__ void stage_key_side(const Launch& launch, const Item& item, u32 key, int column,
                                    Factors& to) {
  const TileStager<Storage, kQkWidth> keys(to.qk, launch.k, column, launch.qk_dim);
  const TileStager<Storage, kVWidth> values(to.values, launch.v, column, launch.v_dim);
  key += keys.own_row();
  keys.stage<false>(key_line(launch, item, key, launch.k, launch.k_scales));
  values.stage<false>(key_line(launch, item, key, launch.v, launch.v_scales));
}

__forceinline__ void await_copies() {
  asm volatile("cp.async.wait_all;" : : : "memory");
  publish_tiles();
}

struct Modified {
  float score;
  float slope;
  int fault;
};

template <class Mod, class... At>
__forceinline__ Modified modified(const Mod& mod, float score, At... at) {
  const auto derived = mod.evaluate(score, at...);
  return {derived.value, derived.slope, Config::kScoreFaults ? derived.fault : 0};
}

// As call_score_mod.
template <class Mod, class... At>
__noinline__ Modified call_modified(const Mod& mod, float score, At... at) {
  return modified(mod, score, at...);
}

// Whether its rounding would show in the weights. At -1e9, which is how many models hide a row,
// nothing is left of the logarithm of the row's sum.
__forceinline__ bool is_coarse_lse(float lse) {
  constexpr float kLeast = kPrecise ? 0x1p8F : kSame<Element, F16> ? 0x1p11F : 0x1p14F;
  return fabsf(lse) >= kLeast && lse != -infinity();
}

// A pair as if it were visible, and before its row's correction.
// The gradient of its score is weight * spread * slope.
struct Pair {
  float score;  // Before the mod.
  float weight;
  float spread;
  float slope;
  int fault;
};

template <bool kCareful, class Mod>
__forceinline__ Pair weigh_pair(const Launch& launch, const Mod& mod, const Item& item,
                                const Row& row, i64 key, float product, float d_weight,
                                RowTerms terms) {
  Pair pair = {
      .score = __fmul_rn(product, launch.scale), .spread = d_weight + terms.common, .slope = 1};
  // A coarse lse is that of the rounded scores.
  float exponent = kCareful && is_coarse_lse(terms.lse) ? __fsub_rn(pair.score, terms.lse)
                                                        : fmaf(product, launch.scale, -terms.lse);
  if constexpr (Mod::kDefined) {
    const Modified result = at_pair<Mod>(launch, item, row, key, [&](auto... at) {
      if constexpr (Config::kSmallScore) {
        return modified(mod, pair.score, at...);
      } else {
        return call_modified(mod, pair.score, at...);
      }
    });
    exponent = __fsub_rn(result.score, terms.lse);
    pair.slope = result.slope;
    pair.fault = result.fault;
  }
  // A huge score can round to far above its lse.
  pair.weight = exp2_flushed(mod_ops::float_min(exponent * mod_ops::kLog2E, 0));
  return pair;
}

// Zeroes the hidden pairs, if `checked`, and multiplies `gradients` by the weights. Only if
// `kCareful` does that surely give zero for a hidden pair.
template <bool kCareful>
__forceinline__ void apply_weights(bool checked, const Visible& visible, Scores& weights,
                                   Scores& gradients) {
  if (checked) {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      const int at = element_of(i / 2, i % 2);
      const bool shown = shows(visible, i / 2, i % 2);
      weights[at] = shown ? weights[at] : 0;
      gradients[at] = !kCareful || shown ? gradients[at] : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kTileSide / 2; ++i) {
    // Where a weight is zero, a mod's slope may be anything.
    gradients[i] = ScoreMod::kDefined && weights[i] == 0 ? 0 : weights[i] * gradients[i];
  }
}

// Takes all the steps of `side`, whose sums are for the columns from `column` on. Beside done() and
// take(), which gives a step, it has:
//
//   stage_own(column, factors)
//   stage_other(step, turn, column, factors)
//   look(step, turn)       finds what is visible, before a barrier
//   await(turn)            that barrier, after which the staged tiles can be used
//   add(step, turn, factors, scores, d_weights)
template <class Side>
__forceinline__ void take_steps(const Launch& launch, Shared& shared, int column, Side& side) {
  if (side.done()) {
    return;
  }
  auto step = side.take();
  __syncthreads();
  if constexpr (!kPieces) {
    side.stage_own(0, shared.own);
    side.stage_other(step, 0, 0, shared.others[0]);
  }
#pragma unroll 1
  for (int turn = 0;; turn ^= 1) {
    const bool last = side.done();
    const auto next = last ? step : side.take();
    Factors& other = shared.others[kPieces ? 0 : turn];
    side.look(step, turn);
    Scores scores = {};
    Scores d_weights = {};
    const auto multiply = [&](const auto& meanwhile) {
      start_pairs<Backward::kQkDepth, kPieces>(shared.own.qk, other.qk, scores);
      start_pairs<Backward::kVDepth, kPieces>(shared.own.values, other.values, d_weights);
      meanwhile();
      finish_products(scores);
      finish_products(d_weights);
    };
    if constexpr (kPieces) {
      static_assert(!kPieces || kQkWidth == kVWidth);
      // The last round brings the columns whose gradients the block makes.
#pragma unroll 1
      for (int first = 0;; first += kQkWidth) {
        const bool piece = first < max(launch.qk_dim, launch.v_dim);
        __syncthreads();
        if (piece) {
          side.stage_own(first, shared.own);
        }
        side.stage_other(step, turn, piece ? first : column, other);
        side.await(turn);
        if (!piece) {
          break;
        }
        multiply([] {});
      }
    } else {
      const auto stage_next = [&] {
        if (!last) {
          side.stage_other(next, turn ^ 1, 0, shared.others[turn ^ 1]);
        }
      };
      side.await(turn);
      if constexpr (FLEXATTN_WGMMA_PRODUCTS) {
        multiply(stage_next);
      } else {
        stage_next();
        multiply([] {});
      }
    }
    side.add(step, turn, other, scores, d_weights);
    if (last) {
      return;
    }
    step = next;
  }
}

}  // namespace flexattn::cuda::kernel
