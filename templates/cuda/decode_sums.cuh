#pragma once

// How the decode kernel adds up its warps, and then the parts of a request's keys. The parts come
// one after the other, so a block that takes them all gets the bits that merge_parts gives.

#include "epilogue.cuh"

namespace flexattn::cuda::kernel {

// Of one row over some keys: a thread's `kCount` columns, which lie 32 apart.
template <int kCount>
struct RowSums {
  Totals totals = {-infinity(), 0, -infinity()};
  float values[kCount] = {};

  static __forceinline__ RowSums at(const Totals& totals, const float* first) {
    RowSums sums = {totals};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums.values[i] = first[32 * i];
    }
    return sums;
  }

  // The shift moves as Softmax moves it. If either is empty, the sum is exact.
  __forceinline__ void add(const Launch& launch, const RowSums& other) {
    const float rise = (other.totals.shift - totals.shift) * launch.log2_unit;
    const bool moves = rise > kSlack;
    const float factor = exp2_flushed(moves ? -rise : rise);
    const float kept = moves ? factor : 1;
    const float weight = moves ? 1 : other.totals.shift == -infinity() ? 0 : factor;
    totals = {moves ? other.totals.shift : totals.shift,
              fmaf(other.totals.sum, weight, __fmul_rn(totals.sum, kept)),
              fmaxf(totals.max, other.totals.max)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = fmaf(other.values[i], weight, __fmul_rn(values[i], kept));
    }
  }

  // To the output or, if it is `partial`, to the slot of the item's part. The thread whose `first`
  // column is 0 also writes what the whole row has.
  __forceinline__ void write(const Launch& launch, const Item& item, const Row& row, int first,
                             bool partial) const {
    const i64 slot = first_slot(item.request, row) + item.band.part;
    if (partial && first == 0) {
      launch.partial_totals[slot] = totals;
    }
    const float factor = partial ? 1 : conclude(launch, item, row, totals, first == 0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = first + 32 * i;
      if (column < launch.v_dim && partial) {
        launch.partial_rows[slot * launch.partial_step + column] = values[i];
      } else if (column < launch.v_dim) {
        store_float(item.query_row(launch.out, row) + column * launch.out.dim_step,
                    launch.out.format, totals.sum == 0 ? 0 : values[i] * factor);
      }
    }
  }
};

// Block (x, y) takes rows y, y + gridDim.y, ... of the x-th split request.
extern "C" __global__ void __launch_bounds__(kMergeThreads)
    merge_parts(const __grid_constant__ Launch launch) {
  constexpr int kBatch = 16;
  static_assert(kMostParts == kMergeThreads && kMostParts % kBatch == 0);
  __shared__ Totals totals[kMostParts];
  const Item item = split_item(launch);
  const int count = item.request.parts;
  await_last_kernel();
#pragma unroll 1
  for (int index = blockIdx.y; index < launch.heads * item.request.q_len; index += gridDim.y) {
    const Row row = {index / item.request.q_len, index % item.request.q_len};
    const i64 slot = first_slot(item.request, row);
#pragma unroll 1
    for (int column = threadIdx.x; column - threadIdx.x < kVWidth; column += kMergeThreads) {
      const auto fetch = [&](float(&values)[kBatch], int first) {
        const float* const from = launch.partial_rows + (slot + first) * launch.partial_step;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const bool there = first + i < count && column < launch.v_dim;
          values[i] = there ? from[i * launch.partial_step + column] : 0;
        }
      };
      float next[kBatch];
      fetch(next, 0);
      __syncthreads();
      RowSums<1> sum;
      // Empty parts fill the last batch, which then needs no branches.
      totals[threadIdx.x] =
          threadIdx.x < count ? launch.partial_totals[slot + threadIdx.x] : sum.totals;
      __syncthreads();
#pragma unroll 1
      for (int first = 0; first < count; first += kBatch) {
        const Indexed values(next);
        fetch(next, first + kBatch);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          sum.add(launch, {totals[first + i], {values[i]}});
        }
      }
      sum.write(launch, item, row, column, false);
    }
  }
}

}  // namespace flexattn::cuda::kernel
