// The kernel for many rows. Scores are transposed: keys are rows and queries are lanes.

#include "cpu/attention/kernels.h"
#include "cpu/attention/key_stream.h"
#include "cpu/engines/amx_registers.h"
#include "cpu/engines/onednn_tiles.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/prefill.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/attention/finish-inl.h"
#include "cpu/attention/panel_tile-inl.h"
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// Calls `body` with a null pointer to the element type.
template <Format F, class Body>
HWY_INLINE void with_input(DType dtype, const Body& body) {
  if constexpr (F::kDepth == 2) {
    body(static_cast<BFloat16*>(nullptr));
  } else {
    with_stored(dtype, body);
  }
}

template <Format F>
void pack_queries(const Context& context, PanelState& state) {
  const plan::Rows& q = context.arguments.q;
  const std::byte* starts[kQueryLanes<F>];
  locate_queries(context, state.panel, starts);
  with_input<F>(q.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    if constexpr (!Quantized<T>) {
      pack_transposed<F::kDepth>(
          RowList<T>{starts, state.panel.rows, context.problem.qk_dim, q.dim_stride}, state.queries,
          kQueryLanes<F>);
    }
  });
}

// Whether the micro-kernel can read the keys as they lie. Several panels do better on a copy of
// rows that are far apart, since those compete for a few of the cache's sets.
template <Format F>
bool reads_keys_in_place(const Context& context, std::size_t panels) {
  const plan::Rows& k = context.arguments.k;
  const std::int64_t dim = context.problem.qk_dim;
  const std::int64_t row_bytes = dim * std::int64_t{sizeof(float)} / F::kDepth;
  return !kOnAmx<F> && context.onednn == nullptr &&
         k.dtype == (F::kDepth == 2 ? DType::bf16 : DType::f32) && k.dim_stride == 1 &&
         dim % F::kDepth == 0 && (panels == 1 || std::abs(k.token_step) <= 2 * row_bytes);
}

// Brings a tile of V, and of K unless it is read `in_place`, into F's operand type and a layout
// that the caches like. All of the item's panels share the cost. Leaves the keys' addresses in
// `rows`.
template <Format F>
void stage_tile(const Context& context, const KeyStream& stream, KeyTile tile, bool in_place,
                const Scratch& scratch, ValueFilter* filter, KeyRows& rows) {
  const plan::Arguments& arguments = context.arguments;
  const plan::Problem& problem = context.problem;
  const std::int64_t first = tile.seen.begin;
  with_input<F>(problem.k_dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const auto list = [&](Side side, std::int64_t dim, std::int64_t stride) FLEXATTN_INLINE {
      stream.locate(side, tile.first, tile.seen, rows);
      stream.read_scales(side, tile.first, tile.seen, rows);
      if (side == Side::values && filter != nullptr) {
        filter->clean(tile.seen, rows);
        stride = 1;
      }
      return RowList<T>{&rows.starts[first], tile.seen.size(), dim, stride, &rows.scales[first]};
    };
    pack_strips<F::kDepth>(list(Side::values, problem.v_dim, arguments.v.dim_stride),
                           scratch.values + first / F::kDepth * kStripWords, scratch.strip_step);
    const RowList<T> keys = list(Side::keys, problem.qk_dim, arguments.k.dim_stride);
    if (!in_place) {
      pack_rows<F::kDepth>(keys, scratch.keys + first * scratch.key_pitch, scratch.key_pitch);
    }
  });
  for (std::int64_t key = 0; !in_place && key < kTileKeys; ++key) {
    rows.starts[key] = reinterpret_cast<const std::byte*>(scratch.keys + key * scratch.key_pitch);
  }
}

#if FLEXATTN_HAS_NATIVE_BF16
// AMX takes V^T.
HWY_NOINLINE void restage_for_amx(const Context& context, std::span<const PanelState> panels,
                                  Span seen, const Scratch& scratch) {
  std::uint64_t pairs = 0;
  for (const PanelState& state : panels) {
    pairs |= state.mask_owner->mask.pairs();
  }
  turn_strips(scratch.values, scratch.strip_step, context.problem.v_dim, seen, pairs);
}
#endif

// oneDNN takes K as rows without gaps, and V^T likewise.
HWY_NOINLINE void restage_for_onednn(const Context& context, Span seen, int depth,
                                     const Scratch& scratch) {
  context.onednn->take_keys(scratch, seen);
  const std::int64_t pitch = kTileKeys / depth;
  const std::int64_t first = round_down(seen.begin / depth, kLanes);
  float* to = context.onednn->transposed_values(scratch) + first;
  for (std::int64_t d = 0; d < round_up(context.problem.v_dim, kStripWords); d += kLanes) {
    const float* strip = scratch.values + d / kStripWords * scratch.strip_step + d % kStripWords;
    unpack_transposed(strip + first * kStripWords, kStripWords, ceil_div(seen.end, depth) - first,
                      to + d * pitch, pitch);
  }
}

// A value that is not finite spoils its column in all the rows of a product, which takes a panel or
// half of one. So one row of each half tells.
template <Format F>
bool has_finite_sums(const PanelState& state, std::int64_t v_dim) {
  Floats totals[4] = {hn::Zero(kF32), hn::Zero(kF32), hn::Zero(kF32), hn::Zero(kF32)};
  for (int row = 0; row < state.panel.rows; row += kHalfPanel) {
    for (std::int64_t d = 0; d < v_dim; d += 4) {
      unroll<4>([&](auto i) FLEXATTN_INLINE {
        totals[i] = hn::Add(totals[i], load(state.weighted + (d + i) * kQueryLanes<F> + row));
      });
    }
  }
  return std::isfinite(
      hn::GetLane(hn::Add(hn::Add(totals[0], totals[1]), hn::Add(totals[2], totals[3]))));
}

template <Format F>
void finish_panel(const Context& context, const plan::WorkItem& item, const PanelState& state,
                  const ValueFilter* filter, float* rows) {
  for (int row = 0; filter != nullptr && row < state.panel.rows; ++row) {
    filter->restore(state.panel.queries[row], state.weighted + row, kQueryLanes<F>);
  }
  if (item.merge < 0) {
    with_element(context.arguments.out.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
      for (int row = 0; row < state.panel.rows; row += kLanes) {
        write_lanes<F, T>(context, state, row);
      }
    });
    return;
  }
  const std::int64_t pitch = padded_v_dim(context.problem);
  for (int row = 0; row < state.panel.rows; ++row) {
    if (row % kLanes == 0) {
      unpack_transposed(state.weighted + row, kQueryLanes<F>, context.problem.v_dim, rows, pitch);
    }
    finish_row(context, item, state.panel.queries[row],
               row_state(state, row, rows + row % kLanes * pitch));
  }
}

template <Format F>
std::int64_t turns_in_tile(const plan::Problem& problem, std::span<const PanelState> panels) {
  std::int64_t keys = 0;
  for (const PanelState& state : panels) {
    const TileMask& mask = state.mask_owner->mask;
    keys += mask.empty() ? 0 : mask.hull().size() * ceil_div(state.panel.rows, kLanes);
  }
  return keys * turns_per_key<F>(problem);
}

template <Format F>
bool prefill(const Context& context, Items items, Items next, const Scratch& scratch,
             ValueFilter* filter) {
  const AmxRegisters registers(kOnAmx<F>);
  const plan::WorkItem& item = items.front();
  const std::span<PanelState> panels = start_panels(context, item, scratch);
  for (PanelState& state : panels) {
    pack_queries<F>(context, state);
    std::fill_n(state.weighted, scratch.weighted_words, 0);
  }
  const KeyStream stream(context, item);
  const bool in_place = reads_keys_in_place<F>(context, panels.size());
  KeyRows keys;
  FetchQueue& queue = *std::construct_at(scratch.fetch_queue, false);
  for (KeyTile tile; next_tile(context, item, panels, scratch.mods, tile);) {
    stage_tile<F>(context, stream, tile, in_place, scratch, filter, keys);
#if FLEXATTN_HAS_NATIVE_BF16
    if constexpr (kOnAmx<F>) {
      restage_for_amx(context, panels, tile.seen, scratch);
    }
#endif
    if (context.onednn != nullptr) {
      restage_for_onednn(context, tile.seen, F::kDepth, scratch);
    }
    stream.queue_next(tile, next, queue);
    if (tile.next.empty()) {
      queue_rows(context, item, next, queue);
    }
    StagedTile<F> staged{
        context, scratch, tile.first, keys, {queue, turns_in_tile<F>(context.problem, panels)},
        filter};
    for (PanelState& state : panels) {
      if (!state.mask_owner->mask.empty()) {
        attend<F>(staged, state);
      }
    }
  }
  for (const PanelState& state : panels) {
    if (filter == nullptr && !has_finite_sums<F>(state, context.problem.v_dim)) {
      return false;
    }
  }
  for (const PanelState& state : panels) {
    finish_panel<F>(context, item, state, filter, scratch.rows);
  }
  return true;
}

template <Format F>
constexpr PrefillKernel kPrefill{kQueryLanes<F>,     kLanes,    F::kDepth, kOnAmx<F> ? 3 : 0,
                                 kOnAmx<F> ? 32 : 4, prefill<F>};

}  // namespace

const PrefillKernel& choose_prefill([[maybe_unused]] Isa isa, [[maybe_unused]] bool native_bf16) {
#if FLEXATTN_HAS_NATIVE_BF16
  static_assert(kQueryLanes<NativePairs> == 64, "onednn::Layout::pairs needs it");
  if (native_bf16) {
    return isa == Isa::amx ? kPrefill<AmxPairs> : kPrefill<NativePairs>;
  }
#endif
  return kPrefill<F32>;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const PrefillKernel& prefill_kernel(Isa isa, bool native_bf16) {
  return FLEXATTN_FOR_ISA(isa, choose_prefill)(isa, native_bf16);
}
}  // namespace flexattn::cpu
#endif
