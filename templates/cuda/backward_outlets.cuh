#pragma once

// Where a work's sums go: to the gradient, or to a part's rows, which a later kernel adds up.

#include "backward_steps.cuh"

namespace flexattn::cuda::kernel {

// One gradient of a sweep.
struct Outlet {
  const View& view;
  int dim;
  float factor;
  int partial_column;
};

__forceinline__ Outlet query_outlet(const Launch& launch, const BackwardLaunch& backward) {
  return {backward.d_q, launch.qk_dim, launch.scale, 0};
}
__forceinline__ Outlet key_outlet(const Launch& launch, const BackwardLaunch& backward) {
  return {backward.d_k, launch.qk_dim, launch.scale, 0};
}
__forceinline__ Outlet value_outlet(const Launch& launch, const BackwardLaunch& backward) {
  return {backward.d_v, launch.v_dim, dropout_factor(launch), backward.sweep.value_column};
}

// Of the tile's `index`-th key or query. Null if it gets no gradient.
template <bool kOfKeys>
__forceinline__ char* gradient_row(const Launch& launch, const BackwardLaunch& backward,
                                   const View& view, const ListedTile& own, int index) {
  const Item item = own.item(launch);
  if (view.data == nullptr ||
      index >= (kOfKeys ? max(backward.dense_keys, item.request.kv_len) - own.key : own.rows)) {
    return nullptr;
  }
  return kOfKeys ? row_of(view, own.b, own.kv_head, item.request.kv_begin + own.key + index)
                 : item.query_row(view, item.row(launch, index));
}

__forceinline__ float* partial_row(const Sweep& sweep, const Outlet& outlet, int work, int part,
                                   int index) {
  const i64 row = (i64{work} * sweep.parts + part) * sweep.partial_rows + index;
  return sweep.partials + row * sweep.partial_step + outlet.partial_column;
}

// The sums' first column is `column`.
template <bool kOfKeys, int kWidth>
__forceinline__ void deliver(const Launch& launch, const BackwardLaunch& backward,
                             const Assignment& assignment, const Outlet& outlet, int column,
                             GradientSums<kWidth>& sums) {
  const Share& share = assignment.share;
  const bool partial = backward.sweep.parts > 1;
  RowTargets targets = {.first = column};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int index = share.slab * kSquareSide + own_row(r);
    char* const row = gradient_row<kOfKeys>(launch, backward, outlet.view, assignment.own, index);
    float* const part = partial_row(backward.sweep, outlet, share.work, share.part, index);
    targets.rows[r] = partial ? reinterpret_cast<char*>(part) : row;
    targets.columns[r] = row != nullptr ? outlet.dim - column : 0;
  }
  sums.store(outlet.view, outlet.dim, partial, targets, partial ? 1 : outlet.factor);
}

// A warp takes a row of the work that is the block's x, and adds as GradientSums adds segments.
template <class Walk>
__forceinline__ void add_parts(const Launch& launch, const BackwardLaunch& backward,
                               const Outlet& outlet) {
  const Sweep& sweep = backward.sweep;
  const int work = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y) * kAddedRows + group_warp();
  char* const row = gradient_row<Walk::kOwnsKeys>(launch, backward, outlet.view,
                                                  Walk(launch, backward, work).tile, index);
  follow_last_kernel();
#pragma unroll 1
  for (int column = threadIdx.x % 32 * 4; column < outlet.dim && row != nullptr; column += 128) {
    float sums[4] = {};
#pragma unroll 8
    for (int part = 0; part < sweep.parts; ++part) {
      const float4 x =
          *reinterpret_cast<const float4*>(partial_row(sweep, outlet, work, part, index) + column);
      sums[0] += x.x;
      sums[1] += x.y;
      sums[2] += x.z;
      sums[3] += x.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < outlet.dim) {
        store_float(row + (column + i) * outlet.view.dim_step, outlet.view.format,
                    sums[i] * outlet.factor);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kBackwardThreads)
    add_query_parts(const __grid_constant__ Launch launch,
                    const __grid_constant__ BackwardLaunch backward) {
  add_parts<KeyWalk>(launch, backward, query_outlet(launch, backward));
}

// The block's z is 0 for dK, and 1 for dV.
extern "C" __global__ void __launch_bounds__(kBackwardThreads)
    add_key_parts(const __grid_constant__ Launch launch,
                  const __grid_constant__ BackwardLaunch backward) {
  add_parts<QueryWalk>(
      launch, backward,
      blockIdx.z == 0 ? key_outlet(launch, backward) : value_outlet(launch, backward));
}

}  // namespace flexattn::cuda::kernel
