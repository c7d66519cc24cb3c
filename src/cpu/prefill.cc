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
    const OnednnTiles* onednn = context_.onednn;
    if (onednn != nullptr) {
      onednn->multiply_keys(scratch_, state_.queries, mask_);
    }
    for (const Span keys : mask_.segments()) {
      if (onednn == nullptr) {
        if (!context_.rewrites_scores && !mask_.hides && keys.size() % kRows == 0) {
          multiply_keys<true>(keys);
          continue;
        }
        multiply_keys<false>(keys);
      }
      modify_scores(first_key, keys);
    }
    if (context_.problem.dtype == DType::bf16) {
      weigh<true>();
    } else {
      weigh<false>();
    }
    if (onednn != nullptr) {
      add_values(onednn->multiply_values(scratch_, mask_));
    } else {
      multiply_values();
    }
  }

 private:
  using Stored = typename F::Stored;
  static constexpr int kRows = kernel_rows(kVectors);

  // scores = K Q^T. Where they are final, the running maximum comes from the registers.
  template <bool kFinal>
  HWY_NOINLINE void multiply_keys(Span keys) {
    const std::int64_t steps = ceil_div(context_.problem.qk_dim, F::kDepth);
    const std::int64_t chain = context_.problem.dtype == DType::bf16 ? steps + 1 : kPreciseChain;
    const std::int64_t pitch = scratch_.key_pitch;
    const float* staged = scratch_.keys;
    const auto* queries = reinterpret_cast<const Stored*>(state_.queries);
    float* scores = scratch_.scores;
    for (std::int64_t key = keys.begin; key < keys.end; key += kRows) {
      ahead_.step(kRows);
      Sums<kRows, kVectors> sums;
      for (std::int64_t at = 0; at == 0 || at < steps; at += chain) {
        sums.clear();
        multiply<F>(sums, {staged + key * pitch + at, pitch, 1},
                    {queries + at * kPanelLanes, kPanelLanes}, std::min(chain, steps - at));
        sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
          float* score = scores + (key + row) * kPanelLanes + v * kLanes;
          if (at > 0) {
            sum = hn::Add(sum, load(score));
          }
          store(sum, score);
        });
      }
      if constexpr (kFinal) {
        unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
          Floats most = load(reinterpret_cast<float*>(&largest_[v]));
          unroll<kRows>([&](auto row) FLEXATTN_INLINE { most = hn::Max(most, sums.at[row][v]); });
          store(most, reinterpret_cast<float*>(&largest_[v]));
        });
      }
    }
  }

  // The score mod, then the mask, then the running maximum.
  HWY_INLINE void modify_scores(std::int64_t first_key, Span keys) {
    if (context_.rewrites_scores) {
      const Strided scores{scratch_.scores + keys.begin * kPanelLanes, kPanelLanes, 1};
      context_.rewrite_scores({state_.panel, keys.shifted(first_key), scores},
                              mask_.hides ? &mask_.visible[keys.begin] : nullptr, scratch_.mods);
    }
    for (int v = 0; v < kVectors; ++v) {
      if (mask_.hides) {
        hide(scratch_.scores + v * kLanes, keys, mask_.visible.data(), v * kLanes);
      }
      largest_[v] = column_max(scratch_.scores + v * kLanes, keys, largest_[v]);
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
      accumulate(sum, rescale_[v], &state_.sum[lane],
                 scratch_.lost_offset != 0 ? &state_.sum_lost[lane] : nullptr);
      store(shift, &state_.shift[lane]);
      store(largest_[v], &state_.largest[lane]);
    }
  }

  // weighted = weighted * rescale + V^T weights. Each tile is summed from zero, which keeps the
  // rounding error of long rows small.
  HWY_NOINLINE void multiply_values() {
    const std::int64_t v_dim = context_.problem.v_dim;
    const std::int64_t lost_offset = scratch_.lost_offset;
    const auto* weights = reinterpret_cast<const Stored*>(scratch_.scores);
    for (std::int64_t d = 0; d < v_dim; d += kRows) {
      ahead_.step(kRows);
      const float* strip =
          scratch_.values + d / kStripWords * scratch_.strip_step + d % kStripWords;
      Sums<kRows, kVectors> sums;
      sums.clear();
      for (const Span keys : mask_.segments()) {
        multiply<F>(sums, {strip + keys.begin / F::kDepth * kStripWords, 1, kStripWords},
                    {weights + keys.begin * kPanelLanes, F::kDepth * kPanelLanes},
                    ceil_div(keys.size(), F::kDepth));
      }
      float* weighted = state_.weighted + d * kPanelLanes;
      const auto add_sums = [&](float* lost) FLEXATTN_INLINE {
        sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
          const int at = row * kPanelLanes + v * kLanes;
          accumulate(sum, rescale_[v], weighted + at, lost != nullptr ? lost + at : nullptr);
        });
      };
      if (lost_offset != 0) {
        add_sums(weighted + lost_offset);
      } else {
        add_sums(nullptr);
      }
    }
  }

  // The same, given the product.
  HWY_NOINLINE void add_values(const float* product) {
    const std::int64_t lost_offset = scratch_.lost_offset;
    const std::int64_t v_dim = context_.problem.v_dim;
    const std::int64_t work = 1 + ceil_div(kTileKeys, v_dim);  // A row's share of both products.
    for (std::int64_t d = 0; d < v_dim; ++d) {
      ahead_.step(work);
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const std::int64_t at = d * kPanelLanes + v * kLanes;
        float* total = state_.weighted + at;
        accumulate(load(product + at), rescale_[v], total,
                   lost_offset != 0 ? total + lost_offset : nullptr);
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
  const std::byte* starts[kPanelLanes];
  for (int row = 0; row < state.panel.rows; ++row) {
    const Query& query = state.panel.queries[row];
    starts[row] = context.problem.query_row(q, query.request, query.head, query.token);
  }
  with_input<F>(q.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    if constexpr (!Quantized<T>) {
      pack_transposed<F::kDepth>(
          RowList<T>{starts, state.panel.rows, context.problem.qk_dim, q.dim_stride}, state.queries,
          kPanelLanes);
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
    stream.locate(Side::keys, tile, rows);
    pack_rows<F::kDepth>(list(problem.qk_dim, arguments.k.dim_stride),
                         scratch.keys + first * scratch.key_pitch, scratch.key_pitch);
    stream.locate(Side::values, tile, rows);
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

void finish_panel(const Context& context, const plan::WorkItem& item, const PanelState& state,
                  float* rows) {
  const std::int64_t pitch = padded_v_dim(context.problem);
  for (int row = 0; row < state.panel.rows; ++row) {
    if (row % kLanes == 0) {
      unpack_transposed(state.weighted + row, kPanelLanes, context.problem.v_dim, rows, pitch);
    }
    finish_row(context, item, state.panel.queries[row],
               {rows + row % kLanes * pitch, state.shift[row], state.sum[row], state.largest[row]});
  }
}

template <Format F>
void prefill(const Context& context, const plan::WorkItem& item, const plan::WorkItem* next,
             const Scratch& scratch) {
  const std::span<PanelState> panels = start_panels(context, item, kPanelLanes, scratch);
  for (PanelState& state : panels) {
    pack_queries<F>(context, state);
    std::fill_n(state.weighted, scratch.weighted_words, 0);
  }
  const KeyStream stream(context, item);
  const std::int64_t work = std::ssize(panels) * (kTileKeys + context.problem.v_dim);  // GEMM rows.
  for (KeyTile tile; next_tile(context, item, panels, scratch.mods, tile);) {
    stage_tile<F>(context, stream, tile, scratch);
    if (context.onednn != nullptr) {
      restage_for_onednn(context, tile.seen, F::kDepth, scratch);
    }
    Prefetcher ahead = stream.prefetch(tile, next, work);
    for (PanelState& state : panels) {
      if (state.mask_owner->mask.empty()) {
        continue;
      }
      const auto vectors = static_cast<int>(ceil_div(state.panel.rows, kLanes));
      with_constant<kPanelVectors>(vectors, [&](auto width) FLEXATTN_INLINE {
        PanelTile<F, width>(context, scratch, state, ahead).attend(tile.first);
      });
    }
  }
  for (const PanelState& state : panels) {
    finish_panel(context, item, state, scratch.rows);
  }
}

template <Format F>
constexpr PrefillKernel kPrefill{kPanelLanes, kLanes, F::kDepth, prefill<F>};

}  // namespace

const PrefillKernel& choose_prefill([[maybe_unused]] bool native_bf16) {
#if FLEXATTN_HAS_NATIVE_BF16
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
