// The packers of stream-inl.h's micro-kernels.

#if defined(FLEXATTN_STREAM_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_STREAM_PACK_INL_H
#undef FLEXATTN_STREAM_PACK_INL_H
#else
#define FLEXATTN_STREAM_PACK_INL_H
#endif

#include "templates/gemm/stream-inl.h"
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// Packs a query for products with rows of T.
template <class T, StreamProducts kProducts, class Q>
HWY_INLINE void pack_query(const Row<const Q>& row, float* to, std::int64_t chunk_step) {
  for (std::int64_t at = 0; at < row.size; at += kChunk, to += chunk_step) {
    if constexpr (kProducts == StreamProducts::floats) {
      const Floats low = row.floats(at);
      const Floats high = row.floats(at + kLanes);
      store(kSplitsByParity<T> ? hn::ConcatEven(kF32, high, low) : low, to);
      store(kSplitsByParity<T> ? hn::ConcatOdd(kF32, high, low) : high, to + kLanes);
    } else {
      store(load_words<2>(row, at / 2), to);
    }
  }
}

template <Blocked T>
HWY_INLINE void stage_row(const Row<const T>& row, float* to) {
  widen_blocks(row.data, row.size,
               [&](std::int64_t at, Floats values) FLEXATTN_INLINE { store(values, to + at); });
}

// Copies a row to whole chunks. As f16, fp8 has 1 / kWidenedUnit times its value.
template <class T, class Operand>
HWY_INLINE void stage_row(const Row<const T>& row, Operand* to) {
  const auto put = [&](auto lanes, const T* from, std::int64_t at) FLEXATTN_INLINE {
    if constexpr (!std::is_same_v<T, Operand>) {
      hn::StoreU(fp8_as_f16(lanes, from), lanes, reinterpret_cast<std::int16_t*>(to + at));
    } else {
      std::memcpy(to + at, from, hn::MaxLanes(lanes) * sizeof(T));
    }
  };
  const hn::ScalableTag<std::int16_t> chunk;
  std::int64_t at = 0;
  if (row.stride == 1) {
#pragma GCC unroll 4
    for (; at + kChunk <= row.size; at += kChunk) {
      put(chunk, row.data + at, at);
    }
    if (at + kLanes == row.size) {
      put(hn::Half<hn::ScalableTag<std::int16_t>>(), row.data + at, at);
      std::fill_n(to + row.size, kLanes, Operand{});
      return;
    }
  }
  for (; at < row.size; at += kChunk) {
    T spare[kChunk];
    put(chunk, row.read(at, spare), at);
  }
}

// Undoes the order of a chunk's lanes in a row of sums.
template <class T, StreamProducts kProducts>
void restore_order(float* sums, std::int64_t size) {
  for (std::int64_t at = 0; at < size; at += kChunk) {
    if constexpr (kProducts == StreamProducts::bf16_pairs) {
#if FLEXATTN_HAS_NATIVE_BF16
      Floats first = load(sums + at);
      Floats second = load(sums + at + kLanes);
      sort_columns(first, second);
      store(first, sums + at);
      store(second, sums + at + kLanes);
#endif
    } else if constexpr (kSplitsByParity<T>) {
      hn::StoreInterleaved2(load(sums + at), load(sums + at + kLanes), kF32, sums + at);
    }
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
