#pragma once

// What Hopper's kernels share: a block is a producer warpgroup, which fills buffers in shared
// memory, and a consumer warpgroup for each slab.

#include "hopper_ops.cuh"
#include "staging.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kConsumers = Config::kSlabs;
inline constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
// The swizzle repeats every 1024 bytes of the address.
inline constexpr int kTileAlignment = 1024;
// A producer may use the other bits of a step's checks, from 32 to kMarkStep / 2.
inline constexpr int kTileChecks = ~(kMarkStep - 32);

// Buffers that the producer fills and the consumers drain in turn. Uses count from 0. Each
// goes through all four steps, since a barrier's phase must be waited for before the next begins.
template <int kStages>
struct Queue {
  Barrier full[kStages];
  Barrier empty[kStages];

  static __forceinline__ u32 stage(u32 use) { return use % kStages; }

  __forceinline__ void init() {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      full[i].init(2 * kGroupThreads);
      empty[i].init(kConsumers * kGroupThreads);
    }
  }
  __forceinline__ Barrier& acquire(u32 use) {
    empty[stage(use)].wait(use / kStages % 2 ^ 1);
    return full[stage(use)];
  }
  // A thread arrives twice: for its stores, and for its cp.async copies if it has made any. Raising
  // the count only for copies would do too, but compute-sanitizer's synccheck cannot follow that.
  __forceinline__ void publish(u32 use, bool copied = false) {
    if (copied) {
      full[stage(use)].arrive_after_copies();
    }
    full[stage(use)].arrive(copied ? 1 : 2);
  }
  __forceinline__ void await(u32 use) { full[stage(use)].wait(use / kStages % 2); }
  __forceinline__ void release(u32 use) { empty[stage(use)].arrive(); }
};

// One thread has TMA copy a box of rows into each panel of a tile that has `kRows`.
template <int kRows, int kWidth>
__forceinline__ void copy_panels(char* to, const TensorMap& map, BoxOrigin at, Barrier& full) {
  full.expect_bytes(tile_bytes(map.box_rows, kWidth));
#pragma unroll
  for (int panel = 0; panel < panels_of(kWidth); ++panel) {
    copy_box(to + panel * kRows * kPanelBytes, map, at, full);
    at.column += kPanelElements;
  }
}

template <int kWidth>
__forceinline__ void prefetch_panels(const TensorMap& map, BoxOrigin at) {
#pragma unroll
  for (int panel = 0; panel < panels_of(kWidth); ++panel) {
    prefetch_box(map, at);
    at.column += kPanelElements;
  }
}

// Calls `produce()`, or `consume(warp)` with the warp's number among the consumers'. They get the
// registers that the producer leaves, of which there are enough for all if there is one consumer.
template <int kProducerRegisters, class Produce, class Consume>
__forceinline__ void take_roles(const Produce& produce, const Consume& consume) {
  constexpr int kRegisters = 65536 / kThreads / 8 * 8 * (1 + kConsumers);
  constexpr int kConsumerRegisters = (kRegisters - kProducerRegisters) / kConsumers;
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  if (warp < 4) {
    if constexpr (kConsumers > 1) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kProducerRegisters));
    }
    produce();
  } else {
    if constexpr (kConsumers > 1) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kConsumerRegisters));
    }
    consume(warp - 4);
  }
}

}  // namespace flexattn::cuda::kernel
