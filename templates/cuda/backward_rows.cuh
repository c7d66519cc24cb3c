#pragma once

// The backward pass's small kernels: before the tiles, each row's terms; after them, the gradients
// of the sinks and the tables.

#include "backward_launch.cuh"
#include "dropout.cuh"
#include "row_stores.cuh"

namespace flexattn::cuda::kernel {

using Upstream = Backward::Upstream;  // Of the output and its gradient.

// Of a row that is NaN. Its gradients and, once corrected, its weights are NaN at every score but
// -inf, which an lse of NaN would not leave out.
__forceinline__ RowTerms spoiled_terms() {
  return {-0x1.fffffep127F, not_a_number(), not_a_number(), 0};
}

// Of a row that adds nothing to any gradient.
__forceinline__ RowTerms dropped_terms() { return {infinity(), 0, 1, -infinity()}; }
__forceinline__ bool is_dropped(const RowTerms& terms) { return terms.lse == infinity(); }

template <int kLanes, class T>
__forceinline__ T sum_over_lanes(T x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

// A lane's share of d_out . out, in a row that a quad takes.
__forceinline__ float output_product(const View& out, const char* x, const View& d_out,
                                     const char* y, int dim) {
  constexpr int kCount = 16 / sizeof(Upstream);
  struct alignas(16) Chunk {
    Upstream values[kCount];
  };
  const int whole = out.vectors && d_out.vectors ? dim / kCount : 0;
  float sum = 0;
#pragma unroll 4
  for (int chunk = quad_lane(); chunk < whole; chunk += 4) {
    const Chunk a = load<Chunk>(x + 16 * i64{chunk});
    const Chunk b = load<Chunk>(y + 16 * i64{chunk});
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sum = fmaf(widen(a.values[i]), widen(b.values[i]), sum);
    }
  }
#pragma unroll 1
  for (int d = whole * kCount + quad_lane(); d < dim; d += 4) {
    sum = fmaf(widen(load<Upstream>(x + d * out.dim_step)),
               widen(load<Upstream>(y + d * d_out.dim_step)), sum);
  }
  return sum;
}

// Whether the row has its sink's lse and an output of zeros, as one does that sees no key.
__forceinline__ bool sees_only_sink(const Launch& launch, const Item& item, const Row& row,
                                    float lse) {
  bool alone = launch.sinks.data != nullptr &&
               lse == load_float(row_of(launch.sinks, 0, row.head, 0), launch.sinks.format);
  const char* out = item.query_row(launch.out, row);
#pragma unroll 1
  for (int d = 0; d < launch.v_dim && alone; ++d) {
    alone = widen(load<Upstream>(out + d * launch.out.dim_step)) == 0;
  }
  return alone;
}

// Block (x, y) takes the y-th kTermRows of the x-th Work, if there is one. This is the first kernel
// of a call, and clears the tallies of all its sweeps.
extern "C" __global__ void __launch_bounds__(kBackwardThreads)
    find_row_terms(const __grid_constant__ Launch launch,
                   const __grid_constant__ BackwardLaunch backward) {
  admit_next_kernel();
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x < kMostSweeps) {
    backward.tallies[threadIdx.x] = {};
  }
  if (blockIdx.x >= launch.work_count) {
    return;
  }
  const Item item = Item::fetch(launch, static_cast<int>(blockIdx.x));
  const Row row = item.row(launch, static_cast<int>(blockIdx.y * kTermRows + threadIdx.x / 4));
  const float lse = load<float>(item.query_row(launch.lse, row));
  const float d_lse =
      backward.d_lse.data != nullptr ? load<float>(item.query_row(backward.d_lse, row)) : 0;
  const float product =
      sum_over_lanes<4>(output_product(launch.out, item.query_row(launch.out, row), backward.d_out,
                                       item.query_row(backward.d_out, row), launch.v_dim));
  if (row.real && quad_lane() == 0) {
    const bool unused = isnan(product) && sees_only_sink(launch, item, row, lse);
    *reinterpret_cast<RowTerms*>(item.query_row(backward.row_terms, row)) =
        isnan(lse)   ? spoiled_terms()
        : isinf(lse) ? dropped_terms()
                     : RowTerms{lse, d_lse - (unused ? 0 : product), 1, -lse * mod_ops::kLog2E};
    if constexpr (Config::kDrops) {
      *reinterpret_cast<u64*>(item.query_row(backward.salts, row)) = salt_of(launch, item, row);
    }
  }
}

// A block takes one head, and adds in a fixed order.
extern "C" __global__ void __launch_bounds__(kBackwardThreads)
    sum_sinks(const __grid_constant__ Launch launch,
              const __grid_constant__ BackwardLaunch backward) {
  __shared__ double sums[kBackwardThreads / 32];
  follow_last_kernel();
  const int head = static_cast<int>(blockIdx.x);
  const float sink = load_float(row_of(launch.sinks, 0, head, 0), launch.sinks.format);
  double sum = 0;
#pragma unroll 1
  for (int b = 0; b < backward.requests && sink != -infinity(); ++b) {
    const Request request = launch.requests[b];
#pragma unroll 4
    for (i64 token = threadIdx.x; token < request.q_len; token += kBackwardThreads) {
      const i64 at = request.q_begin + token;
      const RowTerms terms = load<RowTerms>(row_of(backward.row_terms, b, head, at));
      sum += expf(sink - terms.lse) * terms.correction * terms.common;
    }
  }
  sum = sum_over_lanes<32>(sum);
  if (threadIdx.x % 32 == 0) {
    sums[threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kBackwardThreads / 32; ++warp) {
      sum += sums[warp];
    }
    store_float(row_of(backward.d_sinks, 0, head, 0), backward.d_sinks.format, sum);
  }
}

extern "C" __global__ void __launch_bounds__(kBackwardThreads)
    store_table(const __grid_constant__ TableGradient table) {
  follow_last_kernel();
#pragma unroll 1
  for (i64 entry = i64{blockIdx.x} * kBackwardThreads + threadIdx.x; entry < table.count;
       entry += i64{gridDim.x} * kBackwardThreads) {
    char* to = table.data;
    i64 rest = entry;
#pragma unroll 1
    for (int dim = table.rank - 1; dim >= 0; --dim) {
      to += rest % table.sizes[dim] * table.steps[dim];
      rest /= table.sizes[dim];
    }
    store_float(to, table.format, table.sums != nullptr ? table.sums[entry] : 0);
  }
}

}  // namespace flexattn::cuda::kernel
