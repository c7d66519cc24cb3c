// The backward pass's loops on AMX. It sums whole steps, so both operands are padded with zeros to
// those.

#if defined(FLEXATTN_AMX_BACKWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_AMX_BACKWARD_INL_H
#undef FLEXATTN_AMX_BACKWARD_INL_H
#else
#define FLEXATTN_AMX_BACKWARD_INL_H
#endif

#include "core/memory.h"
#include "cpu/engines/amx_products-inl.h"
#include "cpu/engines/vector_backward-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

namespace amx_backward {

inline void pack_summed_rows(const RowList& rows, Matrix to) {
  backward::pack_summed_rows<2>(rows, to);
  std::fill(to.data + ceil_div(rows.count, 2) * to.pitch,
            to.data + round_up(rows.count, kAmxDepth) / 2 * to.pitch, 0);
}

inline void pack_summed_keys(const RowList& rows, std::int64_t first, std::uint64_t pairs,
                             Matrix to) {
  backward::pack_summed_keys<2>(rows, first, pairs, to);
  turn_strips(to.data, to.pitch, rows.size, {first, first + rows.count}, pairs);
}

inline void multiply_keys(const TileMask& mask, int queries, Matrix keys, const float* panel,
                          std::int64_t dim, float* tile) {
  amx_multiply_keys(keys.data, nullptr, keys.pitch, mask.hull(), panel, queries, dim, tile,
                    kPanelLanes, NoPause());
}

inline void pair_tile(const TileMask& mask, int queries, float* tile, float* key_pairs) {
  for (std::int64_t key = mask.hull().begin; key < round_up(mask.hull().end, 2); ++key) {
    float* row = tile + key * kPanelLanes;
    std::fill(row + queries, row + round_up(queries, kAmxDepth), 0);
  }
  backward::pair_tile(mask, queries, tile, key_pairs);
  const Span window = amx_window(mask.hull());
  const std::uint64_t kept = mask.pairs();
  for (std::int64_t v = 0; v < kPanelVectors; ++v) {
    clear_other_pairs(window, kept, tile + v / 2 * kPanelLanes + v % 2 * kLanes,
                      std::int64_t{2} * kPanelLanes);
    if (key_pairs != nullptr) {
      clear_other_pairs(window, kept, key_pairs + v * kLanes, kPanelLanes);
    }
  }
}

inline void add_to_queries(const TileMask& mask, int queries, Matrix keys, const float* tile,
                           std::int64_t dim, float* total) {
  amx_add_values(keys.data, keys.pitch, mask.hull(), tile, kPanelLanes, queries, dim, total,
                 kPanelLanes, NoPause());
}

inline void add_to_keys(std::span<const PanelTerm> terms, std::int64_t row_pitch, std::int64_t dim,
                        Matrix total) {
  const std::uint64_t pairs = backward::pairs_of(terms);
  const Span keys{round_down(2 * std::countr_zero(pairs), kAmxDepth),
                  2 * std::int64_t{64 - std::countl_zero(pairs)}};
  for_amx_sums(keys, dim,
               [&]<int kTall, int kWide>(AmxSums<kTall, kWide> sums, std::int64_t key,
                                         std::int64_t d) FLEXATTN_INLINE {
                 sums.clear();
                 for (const PanelTerm& term : terms) {
                   if (static_cast<std::uint16_t>(term.key_pairs >> key / 2) != 0) {
                     sums.multiply({term.weights + key * kPanelLanes, kPanelLanes,
                                    kAmxRows * kPanelLanes, kLanes},
                                   {term.rows + d, row_pitch, kLanes, kAmxRows * row_pitch},
                                   ceil_div(term.queries, kAmxDepth));
                   }
                 }
                 constexpr std::int64_t kPitch = std::int64_t{kWide} * kLanes;
                 alignas(kCacheLine) float share[kTall * kAmxRows * kPitch];
                 sums.store(share, kPitch);
                 for (std::int64_t row = 0; row < kTall * kAmxRows; ++row) {
                   float* to = total.data + (key + row) * total.pitch + d;
                   unroll<kWide>([&](auto v) FLEXATTN_INLINE {
                     store(hn::Add(load(to + v * kLanes), load(share + row * kPitch + v * kLanes)),
                           to + v * kLanes);
                   });
                 }
               });
}

inline constexpr BackwardLoops kLoops = [] {
  BackwardLoops loops = backward::loops_of<NativePairs>(pair_tile);
  loops.registers = &kAmxRegisters;
  loops.pack_summed_rows = pack_summed_rows;
  loops.pack_summed_keys = pack_summed_keys;
  loops.multiply_keys = multiply_keys;
  loops.add_to_queries = add_to_queries;
  loops.add_to_keys = add_to_keys;
  return loops;
}();

}  // namespace amx_backward

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
