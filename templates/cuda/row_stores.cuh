#pragma once

// Writes a matrix from a warp's registers to rows in global memory.

#include "item.cuh"

namespace flexattn::cuda::kernel {

template <class T>
__forceinline__ void store_float(char* to, Format format, T value) {
  if (format == Format::f64) {
    *reinterpret_cast<double*>(to) = value;
  } else if (format == Format::f32) {
    *reinterpret_cast<float*>(to) = static_cast<float>(value);
  } else {
    const float x = static_cast<float>(value);
    *reinterpret_cast<unsigned short*>(to) =
        static_cast<unsigned short>(format == Format::f16 ? pack<F16>(x, 0) : pack<Bf16>(x, 0));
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

// A thread's two rows. Each takes so many of the matrix's columns, from its own column `first` on.
struct RowTargets {
  char* rows[2];
  int columns[2];
  int first;
};

// The rows are those of `view`, which has `dim` columns, unless they are `partial`: float32, and
// padded to 8. `indexed()` gives a copy of the sums that a loop can index. The whole warp calls
// this.
template <int kCount, class Indexed>
__forceinline__ void store_rows(const float (&sums)[kCount], const View& view, int dim,
                                bool partial, const RowTargets& to, const Indexed& indexed) {
  const bool vectors = view.vectors && dim % 8 == 0;
  if (partial || (vectors && view.format == Format::f32)) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int column = column_of(i / 2 * 2);
      if (column < to.columns[i % 2]) {
        float* at = reinterpret_cast<float*>(to.rows[i % 2]) + to.first + column;
        *reinterpret_cast<float2*>(at) = {sums[2 * i], sums[2 * i + 1]};
      }
    }
  } else if (vectors && sizeof(Query) == 2) {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      u32 words[4];
#pragma unroll
      for (int group = 0; group < 4; ++group) {
        const int element = element_of(2 * (i / 2 * 4 + group), i % 2);
        words[group] = pack<Query>(sums[element], sums[element + 1]);
      }
      transpose_in_quad(words);
      const int column = i / 2 * 32 + 8 * quad_lane();
      if (column < to.columns[i % 2]) {
        Query* at = reinterpret_cast<Query*>(to.rows[i % 2]) + to.first + column;
        *reinterpret_cast<uint4*>(at) = {words[0], words[1], words[2], words[3]};
      }
    }
  } else {
    const volatile float* copy = indexed();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll 1
      for (int n = 0; n < kCount / 2 && column_of(n) < to.columns[r]; ++n) {
        store_float(to.rows[r] + (to.first + column_of(n)) * view.dim_step, view.format,
                    copy[element_of(n, r)]);
      }
    }
  }
}

}  // namespace flexattn::cuda::kernel
