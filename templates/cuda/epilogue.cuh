#pragma once

// Writes finished rows or partial results.

#include "non_finite.cuh"
#include "row_stores.cuh"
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
  return empty ? 0 : __fdividef(weight, sum) * dropout_factor(launch);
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
  RowTargets targets = {.first = item.column};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Totals totals = softmax.totals(r);
    const bool writes = rows[r].real && quad_lane() == 0 && item.column == 0;
    float factor = 1;
    if (split) {
      const i64 slot = first_slot(item.request, rows[r]) + item.band.part;
      targets.rows[r] = reinterpret_cast<char*>(launch.partial_rows + slot * launch.partial_step);
      if (writes) {
        launch.partial_totals[slot] = totals;
      }
    } else {
      targets.rows[r] = item.query_row(launch.out, rows[r]);
      factor = conclude(launch, item, rows[r], totals, writes);
    }
    targets.columns[r] =
        !rows[r].real ? 0 : (split ? launch.partial_step : launch.v_dim) - item.column;
#pragma unroll
    for (int n = 0; n < kVWidth / 4; ++n) {
      float& sum = sums[element_of(n, r)];
      sum = totals.sum == 0 ? 0 : sum * factor;
    }
  }
  store_rows(sums, launch.out, launch.v_dim, split, targets, [&] { return archive.copy(sums); });
  return Config::kHidesKeys && !finite && !again;
}

// The request that is the block's x among those with split keys.
__forceinline__ Item split_item(const Launch& launch) {
  const int b = launch.split_requests[blockIdx.x];
  return {.request = launch.requests[b], .b = b};
}

}  // namespace flexattn::cuda::kernel
