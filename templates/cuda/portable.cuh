#pragma once

// The kernel for compute capability 8.0 and later. A block takes one Work, and each warp 16 of its
// rows. A tile of V arrives while the scores are made, and the next tile of K while V is used.

#include "marks.cuh"
#include "merge.cuh"
#include "warp_products.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kRows = Config::kSlabs * kSlabRows;
inline constexpr int kThreads = 2 * kRows;

struct Shared {
  char queries[tile_bytes(kRows, kQkWidth)];
  char keys[tile_bytes(kKeys, kQkWidth)];
  char values[tile_bytes(kKeys, kVWidth)];
  float key_scales[kKeys];
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

__forceinline__ void await_tiles() {
  asm volatile("cp.async.wait_all;" : : : "memory");
  __syncthreads();
}

// Returns whether this thread wants the Work done `again`; see non_finite.cuh.
__forceinline__ bool take_work(const Context& context, Shared& shared, bool again) {
  const Launch& launch = context.launch;
  const Item item = Item::fetch(launch, static_cast<int>(blockIdx.x));
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  const bool active = 16 * warp < item.band.rows;
  const RowPair rows = RowPair::of(launch, item, warp);
  const Salts salts = Salts::of(launch, item, rows);

  // A head wider than kQkWidth comes in pieces, and then the queries cannot stay.
  const auto stage_piece = [&](int key, int column, bool with_queries) {
    if (with_queries) {
      stage_queries<kRows, kThreads>(launch, item, 0, column, shared.queries);
    }
    stage_keys<kThreads>(launch, item, key, column, shared.keys, shared.key_scales);
  };

  Softmax softmax;
  WarpProducts<kPrecise> products;
  Archive archive;
  bool archived = false;
  NonFiniteSums left_out;
  Walk walk(item.band);
  Tile tile = {};
  for (bool first = true;; first = false) {
    const bool done = walk.done();
    const int last_key = tile.key;
    if (!done) {
      tile = walk.take(launch);
      stage_piece(tile.key, 0, first || Config::kPieces);
    }
    if (active && !first) {
      products.add_values(shared.values);
      if (done ? archived || again : crosses_epoch(last_key, tile.key)) {
        archive.add(launch, archived, softmax, products.sums);
        archived = true;
        softmax.begin_epoch();
#pragma unroll
        for (int i = 0; i < kVWidth / 2; ++i) {
          products.sums[i] = 0;
        }
      }
    }
    if (done) {
      break;
    }
    await_tiles();
    const bool non_finite = rarely(again) && may_hide_keys(tile) &&
                            in_any_thread(finds_non_finite<kThreads>(launch, item, tile.key));
    stage_values<kThreads>(launch, item, tile.key, shared.values, non_finite);
    const Visible marked = fetch_marked(launch, tile, warp);
    Scores scores = {};
    for (int column = kQkWidth;; column += kQkWidth) {
      if (active) {
        products.add_scores<kRows>(shared.queries, warp, shared.keys, scores);
      }
      if (!Config::kPieces || column >= launch.qk_dim) {
        break;
      }
      __syncthreads();
      stage_piece(tile.key, column, true);
      await_tiles();
    }
    if (active) {
      if constexpr (kQuantized) {
        scale_by_keys(scores, shared.key_scales);
      }
      modify(context, item, rows, tile, find_visible(context, item, rows, tile, marked), scores);
      if (rarely(non_finite)) {
        left_out.look(scores);
        left_out.add(launch, item, tile.key);
      }
      const Rescaling rescaling = softmax.weigh(launch, scores);
      salts.drop(launch, KeyWords(launch, item, tile.key), scores);
      products.take(scores, rescaling);
    }
    await_tiles();
  }
  return active &&
         finish(launch, item, warp, softmax, products.sums, archive, archived, again, left_out);
}

extern "C" __global__ void __launch_bounds__(kThreads, Config::kResidentBlocks)
    attend(const __grid_constant__ Launch launch, const __grid_constant__ ScoreMod score_mod,
           const __grid_constant__ MaskMod mask_mod) {
  extern __shared__ __align__(128) char memory[];
  bool again = false;
#pragma unroll 1
  do {
    const bool wanted =
        take_work({launch, score_mod, mask_mod}, *reinterpret_cast<Shared*>(memory), again);
    again = Config::kHidesKeys && in_any_thread(wanted);
  } while (again);
}

}  // namespace flexattn::cuda::kernel
