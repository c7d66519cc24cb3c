#pragma once

// What a step of either sweep is made of. Four warps own a slab of one side, the queries or the
// keys, and step through slabs of the other. Their own side gives the rows of each matrix.
//
// A Side is that work, apart from bringing the factors to shared memory and multiplying them:
//
//   takes_steps()       whether it needs any
//   end_segment()
//   look(step, checks)  finds what is visible
//   draw(step, factors) finds what dropout drops
//   add(step, checks, factors, scores, d_weights, await)
//                       adds the step to its sums. `d_weights` may be read only after `await()`
//   finish()            stores the sums, or leaves them to the careful kernel
//
// Zero times infinity or NaN is NaN, so a hidden pair can spoil a product. Where a quick kernel's
// sums come out other than finite, a careful one takes the steps again: see
// GradientSums::take_non_finite. All other sums get the same bits from both.

#include "backward_products.cuh"
#include "backward_visibility.cuh"

namespace flexattn::cuda::kernel {

// Heads that are too wide for shared memory come in pieces, and then no slab stays or comes early.
inline constexpr bool kPieces = Backward::kPieces;

// One slab's factors: of the scores, Q or K, and of the weights' gradients, dO or V.
struct Factors {
  char qk[tile_bytes(kSquareSide, kQkWidth)];
  char values[tile_bytes(kSquareSide, kVWidth)];
  // Of queries, whose salts follow if there is dropout. Those are no member of their own, since
  // NVRTC 13.0 lays out an empty [[no_unique_address]] one otherwise than sizeof says.
  RowTerms terms[kSquareSide + Backward::kSaltBytes / sizeof(RowTerms)];

  __forceinline__ u64* salts() { return reinterpret_cast<u64*>(terms + kSquareSide); }
};
static_assert(sizeof(Factors) == Backward::kFactorBytes);

// The columns from `column` on of a factor, for a product with weights. Past its width there are
// none to be stored, so any will do.
template <int kWidth>
__forceinline__ char* columns_from(char* factor, int column) {
  return kPieces || column >= kWidth ? factor : factor + tile_bytes(kSquareSide, column);
}

// Four warps copy a slab of the tile's queries, or of its keys, from `column` on.
template <bool kOfKeys>
struct SlabStager {
  const Launch& launch;
  const BackwardLaunch& backward;
  Item item;
  int first;  // Its key, or its row of the band.

  static __forceinline__ SlabStager of(const Launch& launch, const BackwardLaunch& backward,
                                       const ListedTile& tile, int slab) {
    return {launch, backward, tile.item(launch), (kOfKeys ? tile.key : 0) + slab * kSquareSide};
  }

  __forceinline__ void stage_qk(int column, Factors& to) const {
    stage<Query, kQkWidth>(kOfKeys ? launch.k : launch.q, column, launch.qk_dim, to.qk);
  }

  __forceinline__ void stage_values(int column, Factors& to) const {
    if constexpr (kOfKeys) {
      stage<Storage, kVWidth>(launch.v, column, launch.v_dim, to.values);
    } else {
      stage<Upstream, kVWidth>(backward.d_out, column, launch.v_dim, to.values);
    }
  }

  __forceinline__ void stage_terms(Factors& to) const {
    if (!kOfKeys && threadIdx.x < kSquareSide) {
      RowTerms& terms = to.terms[threadIdx.x];
      const Row row = item.row(launch, first + static_cast<int>(threadIdx.x));
      if (row.real) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :
                     : "r"(shared_address(&terms)), "l"(item.query_row(backward.row_terms, row))
                     : "memory");
      } else {
        terms = dropped_terms();
      }
      if constexpr (Config::kDrops) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
                     :
                     : "r"(shared_address(to.salts() + threadIdx.x)),
                       "l"(item.query_row(backward.salts, row))
                     : "memory");
      }
    }
  }

  template <class Source, int kWidth>
  __forceinline__ void stage(const View& view, int column, int dim, char* to) const {
    const Stager<Source, kSquareSide, kWidth, kBackwardThreads> stager(to, view, column, dim);
    if constexpr (kOfKeys) {
      stager.template stage<false>(key_line(launch, item, first + stager.own_row(), view, {}));
    } else {
      const Row row = item.row(launch, first + stager.own_row());
      stager.template stage<false>({row.real ? item.query_row(view, row) : nullptr});
    }
  }
};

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
  return fabsf(lse) >= kLeast && lse != infinity();
}

// A pair as if it were visible, and before its row's correction. The gradient of its score is
// weight * spread * slope, where the spread is its weight's gradient, through dropout, plus
// RowTerms::common.
struct Pair {
  float score;  // Before the mod.
  float weight;
  float slope;
  int fault;
};

template <bool kCareful, class Mod>
__forceinline__ Pair weigh_pair(const Launch& launch, const Mod& mod, const Item& item,
                                const Row& row, i64 key, float product, const RowTerms& terms) {
  Pair pair = {.score = __fmul_rn(product, launch.scale), .slope = 1};
  const bool coarse = kCareful && is_coarse_lse(terms.lse);
  // Most steps need no more than this, whose roundings 16-bit weights do not show.
  if (!Mod::kDefined && !kPrecise && !coarse) {
    pair.weight = exp2_flushed(fmaf(product, launch.scale * mod_ops::kLog2E, terms.exponent));
    return pair;
  }
  // A coarse lse is that of the rounded scores.
  float exponent =
      coarse ? __fsub_rn(pair.score, terms.lse) : fmaf(product, launch.scale, -terms.lse);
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

// Whether a step makes its weights while their gradients are still being multiplied, as they are
// in backward_hopper.cuh. With a mod, the slopes would have to wait in registers.
inline constexpr bool kWeighsEarly = !ScoreMod::kDefined && Config::kSlabs > 1;

__forceinline__ void zero_hidden(u32 visible, Scores& values) {
#pragma unroll
  for (int i = 0; i < 2 * kRowScores; ++i) {
    float& value = values[element_of(i % kRowScores, i / kRowScores)];
    value = (visible & 1U << i) != 0 ? value : 0;
  }
}

// Turns a step's products into its weights, and those weights' gradients into the scores'. For the
// thread's n-th pair of row r, `weigh(n, r)` gives the Pair, corrected, and `spread(n, r, pair)`
// its spread. Hidden pairs become zero if `checked`, but their gradients surely so only if
// `kCareful`.
template <bool kCareful, class Weigh, class Spread, class Await>
__forceinline__ void take_pairs(bool checked, u32 visible, Scores& weights, Scores& gradients,
                                const Weigh& weigh, const Spread& spread, const Await& await) {
  if constexpr (!kWeighsEarly) {
    await();
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowScores; ++i) {
    const Pair pair = weigh(i / 2, i % 2);
    weights[element_of(i / 2, i % 2)] = pair.weight;
    if constexpr (!kWeighsEarly) {
      gradients[element_of(i / 2, i % 2)] = spread(i / 2, i % 2, pair) * pair.slope;
    }
  }
  if (checked) {
    zero_hidden(visible, weights);
  }
  if constexpr (kWeighsEarly) {
    await();
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      gradients[element_of(i / 2, i % 2)] = spread(i / 2, i % 2, Pair{});
    }
  }
  if constexpr (kCareful) {
    zero_hidden(visible, gradients);
  }
#pragma unroll
  for (int i = 0; i < kSquareSide / 2; ++i) {
    // Where a weight is zero, a mod's slope may be anything.
    gradients[i] = ScoreMod::kDefined && weights[i] == 0 ? 0 : weights[i] * gradients[i];
  }
}

// What a Side is to do. It may lie in shared memory, which spares the registers.
struct Assignment {
  Share share;
  ListedTile own;
};

// All four warps call this.
__forceinline__ void leave_to_careful(const BackwardLaunch& backward, const Share& share,
                                      bool untouched) {
  const Sweep& sweep = backward.sweep;
  if (group_thread() == 0) {
    sweep.redos[atomicAdd(&backward.tallies[sweep.number].redos, 1)] = {share, untouched};
  }
}

}  // namespace flexattn::cuda::kernel
