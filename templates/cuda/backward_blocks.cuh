#pragma once

// The quick kernels for all that backward_hopper.cuh does not take. Block (x, y, z) has the x-th
// work, the y-th piece of the gradient's columns and the z-th part.

#include "backward_plain.cuh"

namespace flexattn::cuda::kernel {

static_assert(Config::kSlabs == 1);

template <class Side>
__forceinline__ void take_own_share(const Context& context, const BackwardLaunch& backward) {
  follow_last_kernel();
  const Share share = {.work = static_cast<int>(blockIdx.x),
                       .part = static_cast<int>(blockIdx.z),
                       .piece = static_cast<int>(blockIdx.y)};
  take_share<Side>(context, backward, share, [](auto& side, auto& feed) { feed.run(side); });
}

// With narrow heads it needs few enough registers for a third block.
inline constexpr int kQueryBlocks =
    !kPrecise && kQkWidth <= 64 && kVWidth <= 64 && Backward::kTermCount == 0 ? 3 : 2;

extern "C" __global__ void __launch_bounds__(kBackwardThreads, kQueryBlocks)
    query_gradients(FLEXATTN_SWEEP_PARAMETERS) {
  take_own_share<QuerySide<false>>({launch, score_mod, mask_mod}, backward);
}

extern "C" __global__ void __launch_bounds__(kBackwardThreads, 2)
    key_gradients(FLEXATTN_SWEEP_PARAMETERS) {
  take_own_share<KeySide<false>>({launch, score_mod, mask_mod}, backward);
}

}  // namespace flexattn::cuda::kernel
