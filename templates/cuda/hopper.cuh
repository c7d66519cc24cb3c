#pragma once

// The kernel for compute capability 9.0. One block stays on each multiprocessor, with a producer
// warpgroup and a consumer warpgroup for each slab of 64 rows.
//
// In each step a consumer starts this tile's scores and the last tile's weighted values, and does
// the softmax while they run. The steps of successive items follow each other without a gap. The
// consumers take turns on the tensor cores, so that one's softmax hides behind another's products.

#include "hopper_producer.cuh"
#include "marks.cuh"
#include "merge.cuh"

namespace flexattn::cuda::kernel {

static_assert(sizeof(Shared) <= Config::kSharedBytes);

__forceinline__ void start_scores(const char* queries, const char* keys, Scores& scores) {
  const Descriptor a(queries, 16);
  const Descriptor b(keys, 16);
  begin_products();
#pragma unroll
  for (int step = 0; step < kQkWidth / 16; ++step) {
    multiply_tiles<kKeys>(scores, a.at(chunk_offset<kSlabRows>(0, 2 * step)),
                          b.at(chunk_offset<kKeys>(0, 2 * step)), step > 0);
  }
  commit_products();
}

__forceinline__ void start_values(const PackedWeights& weights, const char* values, bool adds,
                                  Sums& sums) {
  const Descriptor b(values, kKeys * kPanelBytes);
  begin_products();
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
    for (int column = 0; column < kVWidth; column += 128) {
      const auto from = b.at(chunk_offset<kKeys>(key, column / 8));
      if (kVWidth - column >= 128) {
        multiply_weights<128>(sums + column / 2, weights.pairs + key / 4, from, adds || key > 0);
      } else {
        multiply_weights<64>(sums + column / 2, weights.pairs + key / 4, from, adds || key > 0);
      }
    }
  }
  commit_products();
}

__forceinline__ void await_turn(int consumer) {
  if constexpr (kConsumers > 1) {
    sync_named(kFirstTurnBarrier + consumer, 2 * kGroupThreads);
  }
}
__forceinline__ void pass_turn(int consumer) {
  if constexpr (kConsumers > 1) {
    arrive_named(kFirstTurnBarrier + (consumer + 1) % kConsumers, 2 * kGroupThreads);
  }
}

class Consumer {
 public:
  // `warp` counts the consumers' warps.
  __forceinline__ Consumer(const Context& context, Shared& shared, int warp)
      : context_(context), shared_(shared), warp_(warp) {}

  __forceinline__ void run() {
    Archive archive;
    bool archived = false;
    NonFiniteSums left_out[2];  // An item's first step comes before the last item's end.
    if (slab() == kConsumers - 1) {
      pass_turn(slab());
    }
    for (bool stop = false; !stop; ++step_) {
      Tile tile = next_tile();
      // Most steps are in the middle of an item and need no mask. A copy of the code without any
      // of the branches is faster, since only two warps share a scheduler. A score mod is never
      // copied: the two might be rounded differently.
      if (!ScoreMod::kDefined && !kQuantized && active_) {
        for (; tile.checks == 0; ++step_, tile = next_tile()) {
          multiply({tile.key, 0}, left_out);
        }
      }
      const bool first = (tile.checks & kFirst) != 0;
      const bool fresh = (tile.checks & kFresh) != 0;
      const bool pending = active_;  // The weights await their values.
      Softmax finished = softmax_;
      stop = (tile.checks & kStop) != 0;
      if (first) {
        begin_item(stop);
      } else if (fresh) {
        softmax_.begin_epoch();
      }
      if (active_) {
        multiply(tile, left_out);
        if (leaves_values_out(tile)) {
          left_out[count_ % 2].add(context_.launch, item(count_), tile.key);
        }
      } else {
        stand_by(tile, pending);
      }
      if (fresh && pending) {
        SlottedItem& last = item(count_ - 1);
        if (archived || !first || last.again()) {
          archive.add(context_.launch, archived, finished, sums_);
        }
        if (first) {
          if (finish(context_.launch, last, warp_, finished, sums_, archive, archived, last.again(),
                     left_out[(count_ - 1) % 2])) {
            atomicExch(&last.spoiled, 1);
          }
          __syncwarp();
        }
        archived = !first;
      }
      if (stop && shared_.goes_on()) {
        stop = false;
        shared_.query_queue.await(count_);
        shared_.query_queue.release(count_);
      }
    }
  }

 private:
  __forceinline__ int slab() const { return warp_ / 4; }
  __forceinline__ u32 stage() const { return shared_.key_queue.stage(step_); }
  __forceinline__ SlottedItem& item(u32 count) const { return shared_.items[count % kItemSlots]; }

  __forceinline__ Tile next_tile() {
    shared_.key_queue.await(step_);
    const Tile tile = shared_.steps[stage()];
    return {tile.key, __shfl_sync(kAllLanes, tile.checks, 0)};
  }

  __forceinline__ void begin_item(bool stop) {
    ++count_;
    softmax_ = {};
    active_ = __any_sync(kAllLanes, slab() * kSlabRows < item(count_).band.rows);
    if (!stop) {
      shared_.query_queue.await(count_);
      rows_ = RowPair::of(context_.launch, item(count_), warp_);
      salts_ = Salts::of(context_.launch, item(count_), rows_);
    }
  }

  static __forceinline__ bool leaves_values_out(Tile tile) {
    return Config::kHidesKeys && rarely((tile.checks & kNonFinite) != 0);
  }

  static __forceinline__ void fence_if_staged(Tile tile) {
    if ((tile.checks & kStaged) != 0) {
      fence_async();
    }
  }

  __forceinline__ void take_values(Tile tile) {
    fence_if_staged(tile);
    start_values(weights_, shared_.values[stage()], adds_, sums_);
  }

  __forceinline__ void release_keys(Tile tile) {
    shared_.key_queue.release(step_);
    if ((tile.checks & kLast) != 0) {
      shared_.query_queue.release(count_);
    }
  }

  // The product with values starts even if no weights are pending, and is then dropped. Under a
  // condition, it would make the compiler serialize all the products.
  __forceinline__ void multiply(Tile tile, NonFiniteSums (&left_out)[2]) {
    const Tile checked = {tile.key, tile.checks & kTileChecks};
    const Visible marked = fetch_marked(context_.launch, checked, warp_);
    Scores scores;
    await_turn(slab());
    fence_if_staged(tile);
    start_scores(shared_.queries[shared_.query_queue.stage(count_)][slab()], shared_.keys[stage()],
                 scores);
    shared_.value_queue.await(step_);
    take_values(tile);
    pass_turn(slab());
    const Visible visible = find_visible(context_, item(count_), rows_, checked, marked);
    const KeyWords words(context_.launch, item(count_), tile.key);
    await_products<1>(scores);
    if constexpr (kQuantized) {
      scale_by_keys(scores, shared_.key_scales[stage()]);
    }
    release_keys(tile);
    modify(context_, item(count_), rows_, checked, visible, scores);
    if (leaves_values_out(tile)) {
      left_out[count_ % 2].look(scores);
    }
    const Rescaling rescaling = softmax_.weigh(context_.launch, scores);
    salts_.drop(context_.launch, words, scores);
    await_products<0>(sums_);
    shared_.value_queue.release(step_);
    weights_.set(scores);
    adds_ = (tile.checks & kFresh) == 0;
    if (adds_) {
      rescaling.apply(sums_);
    }
  }

  // The step of an item that has no rows in this slab.
  __forceinline__ void stand_by(Tile tile, bool pending) {
    await_turn(slab());
    pass_turn(slab());
    release_keys(tile);
    shared_.value_queue.await(step_);
    if (pending) {
      take_values(tile);
      await_products<0>(sums_);
    }
    shared_.value_queue.release(step_);
  }

  const Context& context_;
  Shared& shared_;
  int warp_;
  u32 step_ = 0;
  u32 count_ = ~0U;      // Of the item.
  bool active_ = false;  // The item has rows in this slab.
  bool adds_ = false;    // The sums hold earlier tiles of the weights' item and epoch.
  RowPair rows_ = {};
  Salts salts_ = {};
  Softmax softmax_;
  PackedWeights weights_ = {};
  Sums sums_ = {};
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Launch launch, const __grid_constant__ ScoreMod score_mod,
           const __grid_constant__ MaskMod mask_mod, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.query_queue.init();
    shared.key_queue.init();
    shared.value_queue.init();
    shared.stop.init(kThreads);
    fence_async();
  }
  if (threadIdx.x < kItemSlots) {
    shared.items[threadIdx.x].spoiled = 0;
  }
  __syncthreads();
  take_roles<Config::kProducerRegisters>(
      [&] { Producer(launch, maps, shared).run(); },
      [&](int warp) { Consumer({launch, score_mod, mask_mod}, shared, warp).run(); });
}

}  // namespace flexattn::cuda::kernel
