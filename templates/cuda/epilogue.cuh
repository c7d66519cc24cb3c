#pragma once

// Writes finished rows or partial results, and merges the parts of split keys.

#include "non_finite.cuh"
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

// The whole warp calls this. If `archived`, or if the item is being done `again`, the archive holds
// all its epochs. It spoils the sums and the archive. Returns whether the item must be done again.
__forceinline__ bool finish(const Launch& launch, const Item& item, int warp, Softmax& softmax,
                            Sums& sums, Archive& archive, bool archived, bool again,
                            NonFiniteSums& left_out) {
  if (archived || again) {
    left_out.move_into(archive.sums());
    archive.restore(softmax, sums);
  }
  // A value that is not finite reaches every row, whatever its weight.
  const bool finite = is_finite_row(sums, 0);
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
    columns[r] = !rows[r].real ? 0 : (split ? launch.partial_step : launch.v_dim) - item.column;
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
    const volatile float* indexed = archive.copy(sums);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll 1
      for (int n = 0; n < kVWidth / 4 && column_of(n) < columns[r]; ++n) {
        store_output(launch.out, targets[r], item.column + column_of(n), indexed[element_of(n, r)]);
      }
    }
  }
  return Config::kHidesKeys && !finite && !again;
}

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
  Item item = {};
  item.b = launch.split_requests[blockIdx.x];
  item.request = launch.requests[item.b];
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
        store_output(launch.out, item.query_row(launch.out, row), first + thread, value * factor);
      }
      __syncthreads();
    }
  }
}

}  // namespace flexattn::cuda::kernel
