#pragma once

// Writes finished rows or partial results, and merges the parts of split keys.

#include "softmax.cuh"

namespace flexattn::cuda::kernel {

// Adds the sink, writes the row's lse and max score if `writes`, and returns the factor for its
// weighted sums.
__forceinline__ float conclude(const Launch& launch, const Item& item, const Row& row,
                               const Totals& totals, bool writes) {
  constexpr float kUnboost = 1.0F / (1 << kBoost);
  const float shift = __fmul_rn(totals.shift, launch.unit);
  float sink = -infinity();
  float top = shift;
  float weight = kUnboost;
  float sum = totals.sum * kUnboost;
  if (launch.sinks.data != nullptr) {
    sink = load_float(row_of(launch.sinks, 0, row.head, 0), launch.sinks.format);
    top = fmaxf(shift, sink);
    weight *= expf(shift - top);
    sum = fmaf(totals.sum, weight, expf(sink - top));
  }
  const bool empty = totals.sum == 0;
  if (writes && launch.lse.data != nullptr) {
    *reinterpret_cast<float*>(item.query_row(launch.lse, row)) = empty ? sink : top + logf(sum);
  }
  if (writes && launch.max_scores.data != nullptr) {
    *reinterpret_cast<float*>(item.query_row(launch.max_scores, row)) =
        isnan(totals.sum) ? totals.sum : totals.max * launch.unit;
  }
  return empty ? 0 : __fdividef(weight, sum);
}

__forceinline__ void store_output(const View& out, char* row, int column, float value) {
  char* to = row + column * out.dim_step;
  if (out.format == Format::f32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    *reinterpret_cast<unsigned short*>(to) = static_cast<unsigned short>(pack<Query>(value, 0));
  }
}

// The lanes of a quad trade words, so that lane l has word l of each.
__forceinline__ void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (quad_lane() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) == 0) {
        const u32 taken = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? taken : words[i];
        words[i + bit] = upper ? words[i + bit] : taken;
      }
    }
  }
}

__forceinline__ i64 first_slot(const Request& request, const Row& row) {
  return request.first_slot + (i64{row.head} * request.q_len + row.token) * request.parts;
}

// The whole warp calls this. It spoils `sums`.
__forceinline__ void finish(const Launch& launch, const Item& item, int warp,
                            const Softmax& softmax, Sums& sums) {
  const RowPair rows = RowPair::of(launch, item, warp);
  const bool split = item.request.parts > 1;
  char* targets[2];
  int columns[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Totals totals = softmax.totals(r);
    const bool writes = rows[r].real && quad_lane() == 0 && item.column == 0;
    float factor = 1;
    if (split) {
      const i64 slot = first_slot(item.request, rows[r]) + item.band.part;
      targets[r] = reinterpret_cast<char*>(launch.partial_rows + slot * launch.partial_step);
      if (writes) {
        launch.partial_totals[slot] = totals;
      }
    } else {
      targets[r] = item.query_row(launch.out, rows[r]);
      factor = conclude(launch, item, rows[r], totals, writes);
    }
    columns[r] = rows[r].real ? launch.v_dim - item.column : 0;
#pragma unroll
    for (int n = 0; n < kVWidth / 4; ++n) {
      float& sum = sums[element_of(n, r)];
      sum = totals.sum == 0 ? 0 : sum * factor;
    }
  }

  const bool vectors = launch.out.vectors && launch.v_dim % 8 == 0;
  if (split || (vectors && launch.out.format == Format::f32)) {
#pragma unroll
    for (int i = 0; i < kVWidth / 4; ++i) {
      const int column = column_of(i / 2 * 2);
      if (column < columns[i % 2]) {
        float* to = reinterpret_cast<float*>(targets[i % 2]) + item.column + column;
        *reinterpret_cast<float2*>(to) = {sums[2 * i], sums[2 * i + 1]};
      }
    }
  } else if (vectors && sizeof(Query) == 2) {
#pragma unroll
    for (int i = 0; i < kVWidth / 16; ++i) {
      u32 words[4];
#pragma unroll
      for (int group = 0; group < 4; ++group) {
        const int element = element_of(2 * (i / 2 * 4 + group), i % 2);
        words[group] = pack<Query>(sums[element], sums[element + 1]);
      }
      transpose_in_quad(words);
      const int column = i / 2 * 32 + 8 * quad_lane();
      if (column < columns[i % 2]) {
        Query* to = reinterpret_cast<Query*>(targets[i % 2]) + item.column + column;
        *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
      }
    }
  } else {
    Sums indexed;  // In local memory, which keeps this rare path short.
#pragma unroll
    for (int i = 0; i < kVWidth / 2; ++i) {
      indexed[i] = sums[i];
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll 1
      for (int n = 0; n < kVWidth / 4 && column_of(n) < columns[r]; ++n) {
        store_output(launch.out, targets[r], item.column + column_of(n), indexed[element_of(n, r)]);
      }
    }
  }
}

// Block (x, y) takes rows y, y + gridDim.y, ... of the x-th split request. It adds the parts in key
// order, in float64, so that their number adds no error.
extern "C" __global__ void __launch_bounds__(kMostParts)
    merge_parts(const __grid_constant__ Launch launch) {
  __shared__ Totals parts[kMostParts];
  __shared__ float weights[kMostParts];
  const int thread = static_cast<int>(threadIdx.x);
  Item item = {};
  item.b = launch.split_requests[blockIdx.x];
  item.request = launch.requests[item.b];
  const int count = item.request.parts;
#pragma unroll 1
  for (int index = blockIdx.y; index < launch.heads * item.request.q_len; index += gridDim.y) {
    const Row row = {index / item.request.q_len, index % item.request.q_len};
    const i64 slot = first_slot(item.request, row);
    if (thread < count) {
      parts[thread] = launch.partial_totals[slot + thread];
    }
    __syncthreads();
    Totals totals = {-infinity(), 0, -infinity()};
#pragma unroll 4
    for (int part = 0; part < count; ++part) {
      totals.shift = fmaxf(totals.shift, parts[part].shift);
      totals.max = fmaxf(totals.max, parts[part].max);
    }
    if (thread < count) {
      const float shift = parts[thread].shift;
      weights[thread] =
          shift == -infinity() ? 0 : power_of_2((shift - totals.shift) * launch.log2_unit);
    }
    __syncthreads();
    double sum = 0;
#pragma unroll 4
    for (int part = 0; part < count; ++part) {
      sum += double{weights[part]} * parts[part].sum;
    }
    totals.sum = static_cast<float>(sum);
    const float factor = conclude(launch, item, row, totals, thread == 0);
#pragma unroll 1
    for (int column = thread; column < launch.v_dim; column += kMostParts) {
      const float* values = launch.partial_rows + slot * launch.partial_step + column;
      double value = 0;
#pragma unroll 8
      for (int part = 0; part < count; ++part) {
        value += double{weights[part]} * values[part * launch.partial_step];
      }
      store_output(launch.out, item.query_row(launch.out, row), column,
                   static_cast<float>(value * factor));
    }
    __syncthreads();
  }
}

}  // namespace flexattn::cuda::kernel
