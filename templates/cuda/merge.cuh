#pragma once

// Merges the parts of split keys, after the portable and the Hopper kernel.

#include "epilogue.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kMergeWarps = kMergeThreads / 32;
inline constexpr int kLaneParts = kMostParts / 32;

template <class T, class Combine>
__forceinline__ T fold_warp(T x, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

// Lane l has the parts l, l + 32, ... Returns the totals over all, and sets each part's weight.
__forceinline__ Totals merge_totals(const Launch& launch, const Totals* parts, int count,
                                    float* weights) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  const Totals none = {-infinity(), 0, -infinity()};
  Totals own[kLaneParts];
  Totals all = none;
#pragma unroll
  for (int i = 0; i < kLaneParts; ++i) {
    own[i] = lane + 32 * i < count ? parts[lane + 32 * i] : none;
    all = {larger(all.shift, own[i].shift), 0, larger(all.max, own[i].max)};
  }
  all = {fold_warp(all.shift, larger), 0, fold_warp(all.max, larger)};
#pragma unroll
  for (int i = 0; i < kLaneParts; ++i) {
    const float weight = own[i].shift == -infinity()
                             ? 0
                             : exp2_flushed((own[i].shift - all.shift) * launch.log2_unit);
    weights[lane + 32 * i] = weight;
    all.sum = fmaf(weight, own[i].sum, all.sum);
  }
  all.sum = fold_warp(all.sum, [](float a, float b) { return a + b; });
  __syncwarp();
  return all;
}

// Block (x, y) takes rows y, y + gridDim.y, ... of the x-th split request. Each warp adds some
// consecutive parts, and then their sums are added: all in key order, and no sum is long.
extern "C" __global__ void __launch_bounds__(kMergeThreads)
    merge_parts(const __grid_constant__ Launch launch) {
  constexpr int kBatch = 8;
  constexpr int kColumns = 4 * 32;
  __shared__ float weights[kMergeWarps][kMostParts];
  __shared__ __align__(16) float sums[kMergeWarps][kColumns];
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / 32;
  const Item item = split_item(launch);
  const int count = item.request.parts;
  const int share = (count + kMergeWarps - 1) / kMergeWarps;
  const int end = min(count, (warp + 1) * share);
#pragma unroll 1
  for (int index = blockIdx.y; index < launch.heads * item.request.q_len; index += gridDim.y) {
    const Row row = {index / item.request.q_len, index % item.request.q_len};
    const i64 slot = first_slot(item.request, row);
    const Totals totals = merge_totals(launch, launch.partial_totals + slot, count, weights[warp]);
    const float factor = conclude(launch, item, row, totals, thread == 0);
#pragma unroll 1
    for (int first = 0; first < launch.v_dim; first += kColumns) {
      const int column = first + thread % 32 * 4;
      const float* values = launch.partial_rows + slot * launch.partial_step + column;
      float4 sum = {};
#pragma unroll 1
      for (int part = warp * share; part < end && column < launch.v_dim; part += kBatch) {
        float4 x[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (part + i < end) {
            x[i] = *reinterpret_cast<const float4*>(values + (part + i) * launch.partial_step);
          }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (part + i < end) {
            const float w = weights[warp][part + i];
            sum = {fmaf(w, x[i].x, sum.x), fmaf(w, x[i].y, sum.y), fmaf(w, x[i].z, sum.z),
                   fmaf(w, x[i].w, sum.w)};
          }
        }
      }
      *reinterpret_cast<float4*>(&sums[warp][column - first]) = sum;
      __syncthreads();
      if (thread < kColumns && first + thread < launch.v_dim) {
        float value = 0;
#pragma unroll
        for (int from = 0; from < kMergeWarps; ++from) {
          value += sums[from][thread];
        }
        store_float(item.query_row(launch.out, row) + (first + thread) * launch.out.dim_step,
                    launch.out.format, value * factor);
      }
      __syncthreads();
    }
  }
}

}  // namespace flexattn::cuda::kernel
