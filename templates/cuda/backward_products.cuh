#pragma once

// The backward kernels' products, on wgmma or as the portable kernel makes them. Both leave a
// matrix in the same registers, and read the same tiles.

#include "backward_rows.cuh"
#include "non_finite.cuh"
#include "warp_products.cuh"
#if FLEXATTN_WGMMA_PRODUCTS
#include "hopper_ops.cuh"
#endif

namespace flexattn::cuda::kernel {

#if FLEXATTN_WGMMA_PRODUCTS

// Before a barrier, for what this thread has written to a tile.
__forceinline__ void publish_tiles() { fence_async(); }

// Starts `scores` = own other^T, plus `scores` if `kAdds`.
template <int kDepth, bool kAdds>
__forceinline__ void start_pairs(const char* own, const char* other, Scores& scores) {
  const Descriptor a(own, 16);
  const Descriptor b(other, 16);
  begin_products();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    const int offset = chunk_offset<kSquareSide>(0, 2 * step);
    multiply_tiles<kSquareSide>(scores, a.at(offset), b.at(offset), kAdds || step > 0);
  }
  commit_products();
}

template <int kCount>
__forceinline__ void finish_products(float (&results)[kCount]) {
  await_products<0>(results);
}

template <int kWidth>
class Products {
 public:
  float sums[kWidth / 2] = {};

  __forceinline__ void take(const Scores& weights) { weights_.set(weights); }

  __forceinline__ void add_values(const char* tile) {
    const Descriptor b(tile, kSquareSide * kPanelBytes);
    pin(sums);
    begin_products();
#pragma unroll
    for (int row = 0; row < kSquareSide; row += 16) {
#pragma unroll
      for (int column = 0; column < kWidth; column += 128) {
        const auto from = b.at(chunk_offset<kSquareSide>(row, column / 8));
        multiply_weights<(kWidth < 128 ? kWidth : 128)>(sums + column / 2, weights_.pairs + row / 4,
                                                        from, 1);
      }
    }
    commit_products();
  }

 private:
  PackedWeights weights_;
};

#else

__forceinline__ void publish_tiles() {}

template <int kDepth, bool kAdds>
__forceinline__ void start_pairs(const char* own, const char* other, Scores& scores) {
#pragma unroll
  for (int i = 0; i < kSquareSide / 2; ++i) {
    scores[i] = kAdds ? scores[i] : 0;
  }
  WarpProducts<kPrecise>::add_scores<kSquareSide, kDepth>(own, static_cast<int>(threadIdx.x / 32),
                                                          other, scores);
}

template <int kCount>
__forceinline__ void finish_products(float (& /*results*/)[kCount]) {}

template <int kWidth>
using Products = WarpProducts<kPrecise, kWidth>;

#endif

// A thread's share of a matrix. Being volatile keeps it in local memory, where a member would take
// the others too.
template <int kColumns>
struct LocalMatrix {
  volatile float values[kColumns / 2];
};

// `kWidth` columns of the gradient of a block's own rows.
template <int kWidth>
class GradientSums {
 public:
  using Archive = LocalMatrix<kWidth>;  // The sums of earlier segments.

  __forceinline__ explicit GradientSums(Archive& archive) : archive_(archive) {}

  // Starts to add `weights` times the tile, which must stay until finish(). It spoils `weights`.
  __forceinline__ void start(Scores& weights, const char* tile) {
    if constexpr (kScaled) {
      fit_range(weights);
    }
    products_.take(weights);
    products_.add_values(tile);
  }

  __forceinline__ void finish() { finish_products(products_.sums); }

  // Ends a segment. The next starts as the first did, since it may have had a block of its own.
  __forceinline__ void put_away() {
    gather();
    copy_to_archive();
    archived_ = true;
    products_ = {};
    gains_[0] = gains_[1] = kFirstGain;
  }

  // Adds the earlier segments to the last. The next three functions come after this.
  __forceinline__ void gather() {
#pragma unroll
    for (int i = 0; i < kWidth / 2 && kScaled; ++i) {
      products_.sums[i] = __fmul_rn(products_.sums[i], inverse(gains_[i / 2 % 2]));
    }
    if (archived_) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        products_.sums[i] += archive_.values[i];
      }
    }
  }

  __forceinline__ bool is_finite(int r) const { return is_finite_row(products_.sums, r); }

  // The thread's other rows become zeros.
  __forceinline__ void keep_rows(bool first, bool second) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      products_.sums[i] = (i / 2 % 2 == 0 ? first : second) ? products_.sums[i] : 0;
    }
  }

  // As store_rows.
  __forceinline__ void store(const View& view, int dim, bool partial, const RowTargets& targets,
                             float factor) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      products_.sums[i] *= factor;
    }
    store_rows(products_.sums, view, dim, partial, targets, [&] { return copy_to_archive(); });
  }

  // Before start(), replaces the tile's elements that are not finite with zeros, and adds them
  // where their weight is not zero. The whole block calls this, after a put_away().
  __forceinline__ void take_non_finite(Scores& weights, char* tile) {
    // The weights wait in local memory, which leaves registers for this.
    LocalMatrix<kSquareSide> kept;
#pragma unroll
    for (int i = 0; i < kSquareSide / 2; ++i) {
      kept.values[i] = weights[i];
    }
    if (holds_non_finite(tile)) {
      add_non_finite(kept, tile);
      zero_non_finite(tile);
    }
#pragma unroll
    for (int i = 0; i < kSquareSide / 2; ++i) {
      weights[i] = kept.values[i];
    }
  }

 private:
  // A key's weights can all be far below f16's range, and their gradients far above it. So each row
  // has a gain, a power of two, which keeps its largest so far near the top of that range.
  static constexpr bool kScaled = kSame<Element, F16>;
  static constexpr float kFirstGain = 0x1p100F;
  static constexpr int kTileElements = tile_bytes(kSquareSide, kWidth) / sizeof(Element);

  static __forceinline__ float inverse(float power_of_two) {
    return __uint_as_float((254U << 23) - __float_as_uint(power_of_two));
  }

  __forceinline__ void fit_range(Scores& weights) {
    float changes[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = 0;
#pragma unroll
      for (int n = 0; n < kRowScores; ++n) {
        top = fmaxf(top, fabsf(weights[element_of(n, r)]));
      }
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      // The new gain brings `top` to between 2^12 and 2^13.
      const float gain = top * gains_[r] > 0x1p15F
                             ? __uint_as_float((254 + 12 - (__float_as_uint(top) >> 23)) << 23)
                             : gains_[r];
      changes[r] = gain * inverse(gains_[r]);
      gains_[r] = gain;
    }
    if (__any_sync(kAllLanes, changes[0] != 1 || changes[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        products_.sums[i] *= changes[i / 2 % 2];
      }
    }
#pragma unroll
    for (int i = 0; i < kSquareSide / 2; ++i) {
      weights[i] *= gains_[i / 2 % 2];
    }
  }

  static __forceinline__ bool holds_non_finite(const char* tile) {
    bool found = false;
#pragma unroll 1
    for (int i = late_thread(); i < kTileElements; i += kBackwardThreads) {
      found |= !is_finite_element(widen(reinterpret_cast<const Element*>(tile)[i]));
    }
    return __syncthreads_or(found) != 0;
  }

  static __forceinline__ void zero_non_finite(char* tile) {
    __syncthreads();
#pragma unroll 1
    for (int i = late_thread(); i < kTileElements; i += kBackwardThreads) {
      Element& element = reinterpret_cast<Element*>(tile)[i];
      element = is_finite_element(widen(element)) ? element : Element{};
    }
    publish_tiles();
    __syncthreads();
  }

  __forceinline__ void add_non_finite(const LocalMatrix<kSquareSide>& weights, const char* tile) {
#pragma unroll 1
    for (int i = 0; i < 2 * kSquareSide; ++i) {
      const int row = i / 2;
      const int r = i % 2;
      const float weight = __shfl_sync(
          kAllLanes, weights.values[element_of(row / 8 * 2 + row % 2, r)], row % 8 / 2, 4);
#pragma unroll 1
      for (int n = 0; n < kWidth / 4 && weight != 0; ++n) {
        const int column = column_of(n, late_thread() & 3);
        const char* chunk = tile + chunk_offset<kSquareSide>(row, column / kChunkElements);
        const float x = widen(load<Element>(chunk + column % kChunkElements * sizeof(Element)));
        if (!is_finite_element(x)) {
          archive_.values[element_of(n, r)] = archive_.values[element_of(n, r)] + weight * x;
        }
      }
    }
  }

  __forceinline__ const volatile float* copy_to_archive() {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      archive_.values[i] = products_.sums[i];
    }
    return archive_.values;
  }

  Products<kWidth> products_;
  Archive& archive_;
  float gains_[2] = {kFirstGain, kFirstGain};
  bool archived_ = false;
};

}  // namespace flexattn::cuda::kernel
