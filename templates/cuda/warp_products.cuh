#pragma once

// The portable kernel's two products, for one warp's 16 rows: on mma.sync for 16-bit elements, and
// on float32 multiply-adds for float32, whose error bound TF32 cannot meet.

#include "softmax.cuh"
#include "staging.cuh"

namespace flexattn::cuda::kernel {

// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__forceinline__ void load_matrices(u32 (&to)[4], const char* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// d[16 x 16] += a[16 x 16] b[16 x 16]
__forceinline__ void multiply_16(float* d, const u32* a, const u32 (&b)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half, d += 4) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." FLEXATTN_OPERANDS
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
  }
}

template <bool kFloat32, int kWidth = kVWidth>
class WarpProducts;

template <int kWidth>
class WarpProducts<false, kWidth> {
 public:
  float sums[kWidth / 2] = {};

  // `queries` is the tile of all the block's rows.
  template <int kRows, int kDepth = kQkWidth>
  static __forceinline__ void add_scores(const char* queries, int warp, const char* keys,
                                         Scores& scores) {
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      u32 a[4];
      load_matrices<false>(
          a, queries + chunk_offset<kRows>(16 * warp + lane % 16, 2 * step + lane / 16));
      const int offset = chunk_offset<kKeys>(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        u32 b[4];
        load_matrices<false>(b, keys + offset + key * kPanelBytes);
        multiply_16(scores + key / 2, a, b);
      }
    }
  }

  __forceinline__ void take(const Scores& weights, const Rescaling& rescaling) {
    rescaling.apply(sums);
    take(weights);
  }
  __forceinline__ void take(const Scores& weights) { weights_.set(weights); }

  __forceinline__ void add_values(const char* values) {
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int step = 0; step < kWidth / 16; ++step) {
        u32 b[4];
        load_matrices<true>(
            b, values + chunk_offset<kKeys>(lane % 16, 2 * step + lane / 16) + key * kPanelBytes);
        multiply_16(sums + 8 * step, weights_.pairs + key / 4, b);
      }
    }
  }

 protected:
  PackedWeights weights_;
};

// Every sum is made of short ones, and a tile's rounding error is carried into the next.
template <int kWidth>
class WarpProducts<true, kWidth> {
 public:
  float sums[kWidth / 2] = {};

  template <int kRows, int kDepth = kQkWidth>
  static __forceinline__ void add_scores(const char* queries, int warp, const char* keys,
                                         Scores& scores) {
    const int row = 16 * warp + static_cast<int>(threadIdx.x % 32 / 4);
#pragma unroll 1
    for (int first = 0; first < kDepth / 4; first += 8) {
      Scores part = {};
#pragma unroll 2
      for (int chunk = first; chunk < first + 8; ++chunk) {
        const float4 q[2] = {load<float4>(queries + chunk_offset<kRows>(row, chunk)),
                             load<float4>(queries + chunk_offset<kRows>(row + 8, chunk))};
#pragma unroll
        for (int n = 0; n < kRowScores; ++n) {
          const float4 k = load<float4>(keys + chunk_offset<kKeys>(column_of(n % 2), chunk) +
                                        n / 2 * 8 * kPanelBytes);
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            float& sum = part[element_of(n, r)];
            sum = fmaf(q[r].w, k.w, fmaf(q[r].z, k.z, fmaf(q[r].y, k.y, fmaf(q[r].x, k.x, sum))));
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        scores[i] += part[i];
      }
    }
  }

  __forceinline__ void take(const Scores& weights, const Rescaling& rescaling) {
    rescaling.apply(sums);
    rescaling.apply(carries_);
    take(weights);
  }
  __forceinline__ void take(const Scores& weights) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      weights_[i] = weights[i];
    }
  }

  __forceinline__ void add_values(const char* values) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
      for (int n = 0; n < kRowScores; ++n) {
        const float p[2] = {__shfl_sync(kAllLanes, weights_[element_of(n, 0)], owner, 4),
                            __shfl_sync(kAllLanes, weights_[element_of(n, 1)], owner, 4)};
        const char* first = values + n / 2 * 8 * kPanelBytes + quad_lane() % 2 * 8;
#pragma unroll
        for (int group = 0; group < kWidth / 8; ++group) {
          const float2 v = load<float2>(
              first + chunk_offset<kKeys>(2 * owner + n % 2, 2 * group + quad_lane() / 2));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            carries_[4 * group + i] =
                fmaf(p[i / 2], i % 2 == 0 ? v.x : v.y, carries_[4 * group + i]);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      add_carrying(sums[i], carries_[i]);
    }
  }

 private:
  Scores weights_;
  float carries_[kWidth / 2] = {};
};

}  // namespace flexattn::cuda::kernel
