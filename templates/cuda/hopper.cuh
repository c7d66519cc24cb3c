#pragma once

// The kernel for compute capability 9.0. One block stays on each multiprocessor, with a producer
// warpgroup and a consumer warpgroup for each slab of 64 rows.
//
// In each step a consumer starts this tile's scores and the last tile's weighted values, and does
// the softmax while they run. The steps of successive items follow each other without a gap. Two
// consumers take turns on the tensor cores, so that one's softmax hides behind the other's
// products.

#include "epilogue.cuh"
#include "hopper_producer.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
inline constexpr int kFirstTurnBarrier = 2;
// The swizzle repeats every 1024 bytes of the address.
inline constexpr int kTileAlignment = 1024;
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
  if constexpr (kConsumers == 2 && Config::kTurns) {
    sync_named(kFirstTurnBarrier + consumer, 2 * kGroupThreads);
  }
}
__forceinline__ void pass_turn(int consumer) {
  if constexpr (kConsumers == 2 && Config::kTurns) {
    arrive_named(kFirstTurnBarrier + (consumer ^ 1), 2 * kGroupThreads);
  }
}

// `warp` counts the consumers' warps.
__forceinline__ void consume(const Context& context, Shared& shared, int warp) {
  const Launch& launch = context.launch;
  const int consumer = warp / 4;
  Sums sums = {};
  PackedWeights weights = {};
  Softmax softmax;
  RowPair rows = {};
  u32 count = ~0U;      // Of the item.
  bool active = false;  // The item has rows for this consumer.
  bool adds = false;    // The last step was not the first of its item.
  if (consumer == 1) {
    pass_turn(consumer);
  }
  for (u32 step = 0;; ++step) {
    const u32 stage = shared.key_queue.stage(step);
    shared.key_queue.await(step);
    const int flags = __shfl_sync(kAllLanes, shared.steps[stage].checks, 0);
    const Tile tile = {shared.steps[stage].key, flags & kTileChecks};
    const bool first = (flags & kFirst) != 0;
    const bool stop = (flags & kStop) != 0;
    const bool pending = active;  // `weights` await their values.
    count += first ? 1 : 0;
    const Item& item = shared.items[count % kItemSlots];
    if (first) {
      active = __any_sync(kAllLanes, consumer * kSlabRows < item.band.rows);
      if (!stop) {
        shared.query_queue.await(count);
        rows = RowPair::of(launch, item, warp);
      }
    }
    const auto fence_if_staged = [&] {
      if ((flags & kStaged) != 0) {
        fence_async();
      }
    };
    const auto take_values = [&] {
      fence_if_staged();
      start_values(weights, shared.values[stage], adds, sums);
    };
    const auto release_keys = [&] {
      shared.key_queue.release(step);
      if ((flags & kLast) != 0) {
        shared.query_queue.release(count);
      }
    };

    const Softmax finished = softmax;
    await_turn(consumer);
    if (active) {
      Scores scores;
      fence_if_staged();
      start_scores(shared.queries[shared.query_queue.stage(count)][consumer], shared.keys[stage],
                   scores);
      shared.value_queue.await(step);
      // Even with nothing pending, when the result is dropped: the compiler serializes all the
      // products if one that overlaps another is under a condition.
      take_values();
      pass_turn(consumer);
      const Visible visible = find_visible(context, item, rows, tile);
      await_products<1>(scores);
      if constexpr (kQuantized) {
        scale_by_keys(scores, shared.key_scales[stage]);
      }
      release_keys();
      modify(context, item, rows, tile, visible, scores);
      if (first) {
        softmax = {};
      }
      const Rescaling rescaling = softmax.weigh(launch, scores);
      await_products<0>(sums);
      shared.value_queue.release(step);
      weights.set(scores);
      if (!first) {
        rescaling.apply(sums);
      }
    } else {
      pass_turn(consumer);
      release_keys();
      shared.value_queue.await(step);
      if (pending) {
        take_values();
        await_products<0>(sums);
      }
      shared.value_queue.release(step);
    }
    if (first && pending) {
      finish(launch, shared.items[(count - 1) % kItemSlots], warp, finished, sums);
    }
    adds = !first;
    if (stop) {
      return;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Launch launch, const __grid_constant__ ScoreMod score_mod,
           const __grid_constant__ MaskMod mask_mod, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.query_queue.init();
    shared.key_queue.init();
    shared.value_queue.init();
    fence_async();
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  // With one consumer there are registers enough for all.
  constexpr int kConsumerRegisters = (504 - Config::kProducerRegisters) / 2;
  if (warp < 4) {
    if constexpr (kConsumers == 2) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Config::kProducerRegisters));
    }
    Producer(launch, maps, shared).run();
  } else {
    if constexpr (kConsumers == 2) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kConsumerRegisters));
    }
    consume({launch, score_mod, mask_mod}, shared, warp - 4);
  }
}

}  // namespace flexattn::cuda::kernel
