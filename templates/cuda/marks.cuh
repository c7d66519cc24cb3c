#pragma once

// The forward pass's marked tiles, whose visible pairs a run finds once for many heads or requests.

#include "visibility.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kBandThreads = Config::kSlabs * kGroupThreads;

// Starts to load what a marked tile shows, for find_visible. `warp` counts within the band.
__forceinline__ Visible fetch_marked(const Launch& launch, Tile tile, int warp) {
  if (!MaskMod::kDefined || (tile.checks & kMarked) == 0) {
    return {};
  }
  const u32 mark = static_cast<u32>(tile.checks) / kMarkStep;
  const u32 index = mark * kBandThreads + 32 * warp + threadIdx.x % 32;
  const PairBits bits = launch.marked[index];
  return {{bits.rows[0], bits.rows[1]}, Config::kMaskFaults ? launch.marked_faults[index] : 0U};
}

__forceinline__ Visible find_visible(const Context& context, const Item& item, const RowPair& rows,
                                     Tile tile, const Visible& marked) {
  return (tile.checks & (kMarked - 1)) == 0 ? marked : work_out_visible(context, item, rows, tile);
}

// A block for each Mark. It also clears the counter, which saves the host a call.
extern "C" __global__ void __launch_bounds__(kBandThreads)
    mark_tiles(const __grid_constant__ Launch launch, const __grid_constant__ ScoreMod score_mod,
               const __grid_constant__ MaskMod mask_mod) {
  if constexpr (MaskMod::kDefined) {
    const Mark mark = launch.marks[blockIdx.x];
    const Item item = Item::fetch(launch, mark.work);
    const RowPair rows = RowPair::of(launch, item, static_cast<int>(threadIdx.x / 32));
    const Visible visible = work_out_visible({launch, score_mod, mask_mod}, item, rows, mark.tile);
    const u32 index = blockIdx.x * kBandThreads + threadIdx.x;
    launch.marked[index] = {{visible.rows[0], visible.rows[1]}};
    if constexpr (Config::kMaskFaults) {
      launch.marked_faults[index] = static_cast<unsigned char>(visible.faulty);
    }
    if (launch.counter != nullptr && blockIdx.x == 0 && threadIdx.x == 0) {
      *launch.counter = 0;
    }
  }
}

}  // namespace flexattn::cuda::kernel
