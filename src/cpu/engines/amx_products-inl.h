// The products of a panel and a tile of keys on AMX. Each covers a window of whole steps, on the
// tile's grid. A hidden key adds an exact zero, so the window changes no bit.

#if defined(FLEXATTN_AMX_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_AMX_PRODUCTS_INL_H
#undef FLEXATTN_AMX_PRODUCTS_INL_H
#else
#define FLEXATTN_AMX_PRODUCTS_INL_H
#endif

#include "cpu/engines/tile_mask.h"
#include "templates/gemm/amx-inl.h"
#include "templates/simd/pack-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// Zeroes a vector for each pair of keys within `keys` that has no bit in `kept`.
HWY_INLINE void clear_other_pairs(Span keys, std::uint64_t kept, float* pairs, std::int64_t pitch) {
  for (std::uint64_t left = TileMask::pairs_of({&keys, 1}) & ~kept; left != 0; left &= left - 1) {
    store(hn::Zero(kF32), pairs + std::countr_zero(left) * pitch);
  }
}

// Transposes the tiles that hold `keys`, in the strips that pack_strips wrote. A zero weight does
// not hide a NaN, so only the pairs that are `seen` stay.
HWY_INLINE void turn_strips(float* strips, std::int64_t strip_step, std::int64_t dim, Span keys,
                            std::uint64_t seen) {
  for (std::int64_t d = 0; d < dim; d += kStripWords, strips += strip_step) {
    clear_other_pairs(amx_window(keys), seen, strips, kStripWords);
    for (std::int64_t key = amx_window(keys).begin; key < keys.end; key += kAmxDepth) {
      float* tile = strips + key / 2 * kStripWords;
      unpack_transposed(tile, kStripWords, kAmxRows, tile, kStripWords);
    }
  }
}

// scores[key][lane] = (keys + rest) * queries, over `dim` values. `rest` may be null.
template <class Pause>
HWY_INLINE void amx_multiply_keys(const float* keys, const float* rest, std::int64_t key_pitch,
                                  Span wanted, const float* queries, std::int64_t lanes,
                                  std::int64_t dim, float* scores, std::int64_t pitch,
                                  const Pause& pause) {
  const std::int64_t steps = ceil_div(dim, kAmxDepth);
  for_amx_sums({round_down(wanted.begin, kAmxRows), wanted.end}, lanes,
               [&](auto sums, std::int64_t key, std::int64_t lane) FLEXATTN_INLINE {
                 sums.clear();
                 const auto add = [&](const float* rows) FLEXATTN_INLINE {
                   sums.multiply({rows + key * key_pitch, key_pitch, kAmxRows * key_pitch, kLanes},
                                 {queries + lane, pitch, kLanes, kAmxRows * pitch}, steps, pause);
                 };
                 if (rest != nullptr) {
                   add(rest);
                 }
                 add(keys);
                 sums.store(scores + key * pitch + lane, pitch);
               });
}

// totals[d][lane] += strips^T * pairs, over the window of `keys`. The strips have been turned.
template <class Pause>
HWY_INLINE void amx_add_values(const float* strips, std::int64_t strip_step, Span keys,
                               const float* pairs, std::int64_t pair_pitch, std::int64_t lanes,
                               std::int64_t dim, float* totals, std::int64_t pitch,
                               const Pause& pause) {
  const Span window = amx_window(keys);
  const std::int64_t steps = window.size() / kAmxDepth;
  strips += window.begin / 2 * kStripWords;
  pairs += window.begin / 2 * pair_pitch;
  for_amx_sums({0, dim}, lanes, [&](auto sums, std::int64_t d, std::int64_t lane) FLEXATTN_INLINE {
    sums.load(totals + d * pitch + lane, pitch);
    sums.multiply(
        {strips + d / kStripWords * strip_step, kStripWords, strip_step, kAmxRows * kStripWords},
        {pairs + lane, pair_pitch, kLanes, kAmxRows * pair_pitch}, steps, pause);
    sums.store(totals + d * pitch + lane, pitch);
  });
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
