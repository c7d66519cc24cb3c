// The kernel for many rows. Scores are transposed: keys are rows and queries are lanes.

#include "cpu/kernels.h"
#include "cpu/key_stream.h"
#include "cpu/onednn_tiles.h"

#include "templates/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/prefill.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/finish-inl.h"
#include "templates/gemm-inl.h"
#include "templates/pack-inl.h"
#include "templates/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// One panel of kVectors vectors against one staged tile of keys and values.
template <Format F, int kVectors>
class PanelTile {
 public:
  PanelTile(const Context& context, const Scratch& scratch, PanelState& state, Prefetcher& ahead)
      : context_(context),
        scratch_(scratch),
        state_(state),
        ahead_(ahead),
        mask_(state.mask_owner->mask) {
    unroll<kVectors>([&](auto v)
                         FLEXATTN_INLINE { largest_[v] = load(&state.largest[v * kLanes]); });
  }

  HWY_INLINE void attend(std::int64_t first_key) {
    compute_scores(first_key);
    if (context_.problem.dtype == DType::bf16) {
      weigh<true>();
    } else {
      weigh<false>();
    }
    add_values();
  }

 private:
  using Stored = typename F::Stored;
  static constexpr int kRows = kernel_rows(kVectors);
  static constexpr std::int64_t kPitch = kQueryLanes<F>;

  // K Q^T, the mods, and the running maximum.
  HWY_INLINE void compute_scores(std::int64_t first_key) {
    if (context_.onednn != nullptr) {
      context_.onednn->multiply_keys(scratch_, state_.queries, mask_);
    }
    for (const Span keys : mask_.segments()) {
      const Span changed = context_.onednn != nullptr ? keys : changed_after_product(keys);
      if (context_.onednn == nullptr) {
        multiply_keys<true>({keys.begin, changed.begin});
        multiply_keys<false>(changed);
        multiply_keys<true>({changed.end, keys.end});
      }
      modify_scores(first_key, changed);
    }
  }

  HWY_INLINE void add_values() {
    if (context_.onednn != nullptr) {
      add_onednn_product(context_.onednn->multiply_values(scratch_, mask_));
    } else if (scratch_.lost_offset != 0) {
      multiply_values<true>();
    } else {
      multiply_values<false>();
    }
  }

  // The keys whose scores are not final as they leave the micro-kernel, or that it overruns.
  Span changed_after_product(Span keys) const {
    if (context_.rewrites_scores) {
      return keys;
    }
    const std::int64_t whole = round_down(keys.end, kKeyGroup);
    const Span hiding = mask_.hiding.intersect(keys);
    return hiding.empty() ? Span{whole, keys.end}
                          : Span{hiding.begin, whole < keys.end ? keys.end : hiding.end};
  }

  // scores = K Q^T. Where they are final, the running maximum comes from the registers.
  template <bool kFinal>
  HWY_INLINE void multiply_keys(Span keys) {
    if (keys.empty()) {
      return;
    }
    const std::int64_t steps = ceil_div(context_.problem.qk_dim, F::kDepth);
    const std::int64_t chain = context_.problem.dtype == DType::bf16 ? steps : kPreciseChain;
    if (steps <= chain) {
      multiply_chain<false, kFinal>(keys, {0, steps});
      return;
    }
    multiply_chain<false, false>(keys, {0, chain});
    for (std::int64_t at = chain; at < steps; at += chain) {
      multiply_chain<true, false>(keys, {at, std::min(at + chain, steps)});
    }
    for (int v = 0; kFinal && v < kVectors; ++v) {
      largest_[v] = column_max<F>(scratch_.scores + v * kLanes, keys, largest_[v]);
    }
  }

  template <bool kAdds, bool kFinal>
  HWY_NOINLINE void multiply_chain(Span keys, Span steps) {
    const std::int64_t pitch = scratch_.key_pitch;
    const float* staged = scratch_.keys + keys.begin * pitch + steps.begin;
    const auto* queries = reinterpret_cast<const Stored*>(state_.queries) + steps.begin * kPitch;
    float* scores = scratch_.scores + keys.begin * kPitch;
    for (std::int64_t left = keys.size(); left > 0; left -= kRows) {
      ahead_.step(kAdds ? 0 : kRows);
      Sums<kRows, kVectors> sums;
      sums.clear();
      multiply<F>(sums, {staged, pitch, 1}, {queries, kPitch}, steps.size());
      sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
        float* score = scores + row * kPitch + v * kLanes;
        store(kAdds ? hn::Add(sum, load(score)) : sum, score);
      });
      if constexpr (kFinal) {
        unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
          Floats most = sums.at[0][v];
          unroll<kRows - 1>([&](auto row)
                                FLEXATTN_INLINE { most = hn::Max(most, sums.at[row + 1][v]); });
          auto* largest = reinterpret_cast<float*>(&largest_[v]);
          store(hn::Max(load(largest), most), largest);
        });
      }
      staged += kRows * pitch;
      scores += kRows * kPitch;
    }
  }

  // The score mod, then the mask, then the running maximum.
  HWY_INLINE void modify_scores(std::int64_t first_key, Span keys) {
    if (context_.rewrites_scores) {
      const Strided scores{scratch_.scores + keys.begin * kPitch, kPitch, 1};
      context_.rewrite_scores({state_.panel, keys.shifted(first_key), scores},
                              mask_.hides ? &mask_.visible[keys.begin] : nullptr, scratch_.mods);
    }
    for (int v = 0; v < kVectors; ++v) {
      hide<F>(scratch_.scores + v * kLanes, mask_.hiding.intersect(keys), mask_.visible.data(),
              v * kLanes);
      largest_[v] = column_max<F>(scratch_.scores + v * kLanes, keys, largest_[v]);
    }
  }

  // Scores become weights, and what was summed so far learns by how much it must shrink.
  template <bool kCoarse>
  HWY_NOINLINE void weigh() {
    for (int v = 0; v < kVectors; ++v) {
      const int lane = v * kLanes;
      const Floats before = load(&state_.shift[lane]);
      const Floats shift = next_shift(before, largest_[v], context_.shift_slack);
      const Weigher weigher(shift, context_.softmax_scale);
      Floats sum = hn::Zero(kF32);
      for (const Span keys : mask_.segments()) {
        sum = weigh_column<F, kCoarse>(scratch_.scores + v * kLanes, keys, weigher, sum);
      }
      rescale_[v] = weigher.weight<false>(before);
      accumulate_either(sum, v, &state_.sum[lane], &state_.sum_lost[lane]);
      store(shift, &state_.shift[lane]);
      store(largest_[v], &state_.largest[lane]);
    }
  }

  HWY_INLINE void accumulate_either(Floats term, int v, float* total, float* lost) {
    if (scratch_.lost_offset != 0) {
      accumulate(term, rescale_[v], total, lost);
    } else {
      accumulate(term, rescale_[v], total);
    }
  }

  // weighted = weighted * rescale + V^T weights. Each tile is summed from zero, which keeps the
  // rounding error of long rows small. The last keys come first: under a bias such as ALiBi, the
  // first ones alone would give subnormal sums, which are slow.
  template <bool kCompensated>
  HWY_NOINLINE void multiply_values() {
    const std::int64_t v_dim = context_.problem.v_dim;
    const std::int64_t lost_offset = scratch_.lost_offset;
    const std::int64_t strip_step = scratch_.strip_step;
    const std::span<const Span> segments = mask_.segments();
    const auto* weights = reinterpret_cast<const Stored*>(scratch_.scores);
    const float* values = scratch_.values;
    float* weighted = state_.weighted;
    for (std::int64_t d = 0; d < v_dim; d += kRows, weighted += kRows * kPitch) {
      ahead_.step(kRows);
      const float* strip = values + d / kStripWords * strip_step + d % kStripWords;
      Sums<kRows, kVectors> sums;
      sums.clear();
      for (std::size_t left = segments.size(); left > 0; --left) {
        const Span keys = segments[left - 1];
        const std::int64_t last = (keys.end - 1) / F::kDepth;
        multiply<F>(sums, {strip + last * kStripWords, 1, -kStripWords},
                    {weights + last * F::kDepth * kPitch, -F::kDepth * kPitch},
                    ceil_div(keys.size(), F::kDepth));
      }
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const Floats rescale = load(reinterpret_cast<const float*>(&rescale_[v]));
        unroll<kRows>([&](auto row) FLEXATTN_INLINE {
          float* total = weighted + row * kPitch + v * kLanes;
          if constexpr (kCompensated) {
            accumulate(sums.at[row][v], rescale, total, total + lost_offset);
          } else {
            accumulate(sums.at[row][v], rescale, total);
          }
        });
      });
    }
  }

  // The same, given the product.
  HWY_NOINLINE void add_onednn_product(const float* product) {
    const std::int64_t lost_offset = scratch_.lost_offset;
    const std::int64_t v_dim = context_.problem.v_dim;
    const std::int64_t work = 1 + ceil_div(kTileKeys, v_dim);  // A row's share of both products.
    for (std::int64_t d = 0; d < v_dim; ++d) {
      ahead_.step(work);
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const std::int64_t at = d * kPitch + v * kLanes;
        float* total = state_.weighted + at;
        accumulate_either(load(product + at), v, total, total + lost_offset);
      });
    }
  }

  const Context& context_;
  const Scratch& scratch_;
  PanelState& state_;
  Prefetcher& ahead_;
  const TileMask& mask_;
  Floats largest_[kVectors];
  Floats rescale_[kVectors];
};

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
  for (int row = 0; row < state.panel.rows; ++row) {
    const Query& query = state.panel.queries[row];
    starts[row] = context.problem.query_row(q, query.request, query.head, query.token);
  }
  with_input<F>(q.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    if constexpr (!Quantized<T>) {
      pack_transposed<F::kDepth>(
          RowList<T>{starts, state.panel.rows, context.problem.qk_dim, q.dim_stride}, state.queries,
          kQueryLanes<F>);
    }
  });
}

// Brings a tile of K and V into F's operand type and a layout that the caches like. All of the
// item's panels share the cost.
template <Format F>
void stage_tile(const Context& context, const KeyStream& stream, KeyTile tile,
                const Scratch& scratch) {
  const plan::Arguments& arguments = context.arguments;
  const plan::Problem& problem = context.problem;
  const std::int64_t first = tile.seen.begin;
  KeyRows rows;
  with_input<F>(problem.kv_dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const auto list = [&](std::int64_t dim, std::int64_t stride) FLEXATTN_INLINE {
      return RowList<T>{&rows.starts[first], tile.seen.size(), dim, stride, &rows.scales[first]};
    };
    stream.locate(Side::keys, tile.first, tile.seen, rows);
    stream.read_scales(Side::keys, tile.first, tile.seen, rows);
    pack_rows<F::kDepth>(list(problem.qk_dim, arguments.k.dim_stride),
                         scratch.keys + first * scratch.key_pitch, scratch.key_pitch);
    stream.locate(Side::values, tile.first, tile.seen, rows);
    stream.read_scales(Side::values, tile.first, tile.seen, rows);
    pack_strips<F::kDepth>(list(problem.v_dim, arguments.v.dim_stride),
                           scratch.values + first / F::kDepth * kStripWords, scratch.strip_step);
  });
}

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

template <Format F>
void finish_panel(const Context& context, const plan::WorkItem& item, const PanelState& state,
                  float* rows) {
  const std::int64_t pitch = padded_v_dim(context.problem);
  for (int row = 0; row < state.panel.rows; ++row) {
    if (row % kLanes == 0) {
      unpack_transposed(state.weighted + row, kQueryLanes<F>, context.problem.v_dim, rows, pitch);
    }
    finish_row(context, item, state.panel.queries[row],
               {rows + row % kLanes * pitch, state.shift[row], state.sum[row], state.largest[row]});
  }
}

// Of both products of a tile: the prefetcher's turns.
std::int64_t gemm_rows(const plan::Problem& problem, std::span<const PanelState> panels) {
  std::int64_t rows = 0;
  for (const PanelState& state : panels) {
    const TileMask& mask = state.mask_owner->mask;
    rows += mask.empty() ? 0 : mask.hull().size() + problem.v_dim;
  }
  return rows;
}

template <Format F>
void prefill(const Context& context, Items items, Items next, const Scratch& scratch) {
  const plan::WorkItem& item = items.front();
  const std::span<PanelState> panels = start_panels(context, item, scratch);
  for (PanelState& state : panels) {
    pack_queries<F>(context, state);
    std::fill_n(state.weighted, scratch.weighted_words, 0);
  }
  const KeyStream stream(context, item);
  FetchQueue queue;
  for (KeyTile tile; next_tile(context, item, panels, scratch.mods, tile);) {
    stage_tile<F>(context, stream, tile, scratch);
    if (context.onednn != nullptr) {
      restage_for_onednn(context, tile.seen, F::kDepth, scratch);
    }
    stream.queue_next(tile, next, queue);
    if (tile.next.empty()) {
      queue_rows(context, item, next, queue);
    }
    Prefetcher ahead(queue, gemm_rows(context.problem, panels));
    for (PanelState& state : panels) {
      if (state.mask_owner->mask.empty()) {
        continue;
      }
      const auto vectors = static_cast<int>(ceil_div(state.panel.rows, kLanes));
      with_constant<kQueryVectors<F>>(vectors, [&](auto width) FLEXATTN_INLINE {
        PanelTile<F, width>(context, scratch, state, ahead).attend(tile.first);
      });
    }
  }
  for (const PanelState& state : panels) {
    finish_panel<F>(context, item, state, scratch.rows);
  }
}

template <Format F>
constexpr PrefillKernel kPrefill{kQueryLanes<F>, kLanes, F::kDepth, prefill<F>};

}  // namespace

const PrefillKernel& choose_prefill([[maybe_unused]] bool native_bf16) {
#if FLEXATTN_HAS_NATIVE_BF16
  static_assert(kQueryLanes<NativePairs> == 64, "onednn::Layout::pairs needs it");
  if (native_bf16) {
    return kPrefill<NativePairs>;
  }
#endif
  return kPrefill<F32>;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const PrefillKernel& prefill_kernel(Isa isa, bool native_bf16) {
  return FLEXATTN_FOR_ISA(isa, choose_prefill)(native_bf16);
}
}  // namespace flexattn::cpu
#endif
