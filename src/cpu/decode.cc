// The kernel for a few rows, whose speed is that of reading the keys and values once. Scores are
// [row][key], and the next keys are fetched during the arithmetic.

#include "cpu/kernels.h"
#include "cpu/key_stream.h"
#include "plan/schedule.h"

#include "templates/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decode.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/finish-inl.h"
#include "templates/pack-inl.h"
#include "templates/softmax-inl.h"
#include "templates/stream_pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// The keys that stay in L1 while all the rows, and all the passes along a value, go over them.
constexpr std::int64_t kKeyBlock = 32;

constexpr std::int64_t kScorePitch = kTileKeys + kMostLanes;

// The vectors that the softmax takes together, and the prefetcher's turns that they are worth.
constexpr int kWeighed = 4;
constexpr int kWeighingTurns = 2;

// What depends on the stored type.
struct StreamKernels {
  std::int64_t element_bytes;  // Of what the micro-kernels read.
  bool always_stages;
  std::int64_t query_words;
  float value_unit;  // For the values' scales; 0 if they have none.
  void (*pack_queries)(const Context& context, const PanelState& state, float* units);
  void (*stage)(const RowList<std::byte>& rows, std::byte* to, const std::byte** starts);
  // For 1 to kRowGroup rows.
  std::array<void (*)(const StreamBlock&, const float*, const float*, Prefetcher&), kRowGroup> keys;
  std::array<void (*)(const StreamBlock&, float*, Prefetcher&), kRowGroup> values;
  void (*restore_order)(float* sums, std::int64_t size);
};

// Widening fp8 takes two steps, and staging makes the first.
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, Fp8>, Float16, T>;

template <class T, Products kProducts>
void pack_queries(const Context& context, const PanelState& state, float* units) {
  constexpr int kWords = query_words(kProducts);
  const plan::Rows& q = context.arguments.q;
  const std::int64_t size = context.problem.qk_dim;
  const int rows = state.panel.rows;
  for (int index = 0; index < rows; ++index) {
    const Query& query = state.panel.queries[index];
    const std::byte* start = context.problem.query_row(q, query.request, query.head, query.token);
    const int first = index / kRowGroup * kRowGroup;
    float* to = state.queries + (first * ceil_div(size, kChunk) + index - first) * kWords;
    with_element(q.dtype, [&]<class Q>(Q*) FLEXATTN_INLINE {
      const Row<const Q> row{reinterpret_cast<const Q*>(start), q.dim_stride, size};
      units[index] = pack_query<T, kProducts>(row, to, std::min(rows - first, kRowGroup) * kWords);
    });
  }
}

template <class T>
void stage(const RowList<std::byte>& rows, std::byte* to, const std::byte** starts) {
  const RowList<T> own{rows.starts, rows.count, rows.size, rows.stride};
  const std::int64_t pitch = round_up(own.size, kChunk) * std::int64_t{sizeof(Operand<T>)};
  for (std::int64_t index = 0; index < own.count; ++index, to += pitch) {
    stage_row(own[index], reinterpret_cast<Operand<T>*>(to));
    starts[index] = to;
  }
  std::fill_n(starts + own.count, kLanes, to - pitch);
}

template <class T, Products kProducts, int... kIndex>
constexpr StreamKernels make_kernels(std::integer_sequence<int, kIndex...> /*rows*/) {
  return {sizeof(Operand<T>),
          !std::is_same_v<T, Operand<T>>,
          query_words(kProducts),
          Quantized<T> ? kWidenedUnit<T> : 0,
          pack_queries<Operand<T>, kProducts>,
          stage<T>,
          {stream_keys<T, Operand<T>, kProducts, kIndex + 1, kScorePitch, Prefetcher>...},
          {stream_values<Operand<T>, kIndex + 1, kScorePitch, Prefetcher>...},
          restore_order<T>};
}

template <class T, Products kProducts = Products::floats>
constexpr StreamKernels kKernels =
    make_kernels<T, kProducts>(std::make_integer_sequence<int, kRowGroup>());

// Runs one item, or several joined ones: each is a panel here.
class Decoder {
 public:
  Decoder(const StreamKernels& kernels, const Context& context, Items items, const Scratch& scratch)
      : kernels_(kernels),
        context_(context),
        items_(items),
        scratch_(scratch),
        panels_(start_joined(context, items, scratch)),
        rows_(panels_.front().panel.rows),
        qk_size_(round_up(context.problem.qk_dim, kChunk)),
        v_size_(round_up(context.problem.v_dim, kChunk)) {}

  void run(Items next) {
    for (std::size_t index = 0; index < panels_.size(); ++index) {
      kernels_.pack_queries(context_, panels_[index], &units_[index * rows_]);
      std::fill_n(panels_[index].weighted, rows_ * v_size_, 0);
    }
    while (next_tile(context_, items_.front(), panels_, scratch_.mods, tile_)) {
      if (panels_.size() == 1) {
        attend_alone(next);
      } else {
        attend_joined(next);
      }
    }
    for (std::size_t index = 0; index < panels_.size(); ++index) {
      finish(index);
    }
  }

 private:
  void attend_alone(Items next) {
    stream(0).queue_next(tile_, next, queue_);
    const std::int64_t weighing = rows_ * kWeighingTurns * tile_.seen.size() / (kWeighed * kLanes);
    Prefetcher ahead(queue_, turns(tile_.seen, qk_size_ + v_size_) + weighing);
    multiply(Side::keys, 0, tile_.seen, ahead);
    weigh(0, ahead);
    multiply(Side::values, 0, tile_.seen, ahead);
    ahead.finish();
  }

  // A tile of all the heads would not stay in L2, so only the next block is fetched.
  void attend_joined(Items next) {
    const std::int64_t heads = std::ssize(panels_);
    for (const Side side : {Side::keys, Side::values}) {
      for (Span block = first_block(tile_.seen); !block.empty();) {
        const Span after = first_block({block.end, tile_.seen.end});
        queue_joined(side, after, next);
        Prefetcher ahead(queue_, heads * turns(block, side == Side::keys ? qk_size_ : v_size_));
        for (std::int64_t index = 0; index < heads; ++index) {
          if (side == Side::values && block.begin == tile_.seen.begin) {
            weigh(index, ahead);
          }
          multiply(side, index, block, ahead);
        }
        ahead.finish();
        block = after;
      }
    }
  }

  // Queues `block`, or if that is empty the one that comes after this side of the tile.
  void queue_joined(Side side, Span block, Items next) {
    if (block.empty() && side == Side::keys) {
      side = Side::values;
      block = first_block(tile_.seen);
    }
    const auto first_keys = [](Span keys) { return keys.intersect({0, keys.begin + kKeyBlock}); };
    if (!block.empty()) {
      stream(0).queue_joined(side, block.shifted(tile_.first), std::ssize(items_), queue_);
    } else if (!tile_.next.empty() || next.empty()) {
      stream(0).queue_joined(Side::keys, first_keys(tile_.next), std::ssize(items_), queue_);
    } else {
      KeyStream(context_, next.front())
          .queue_joined(Side::keys, first_keys(next.front().keys), std::ssize(next), queue_);
    }
  }

  static Span first_block(Span keys) {
    return keys.intersect({0, round_down(keys.begin, kKeyBlock) + kKeyBlock});
  }

  // The prefetcher's turns in one panel's products with rows of this size.
  std::int64_t turns(Span keys, std::int64_t size) const {
    return ceil_div(rows_, kRowGroup) * keys.size() * size * kernels_.element_bytes /
           Prefetcher::kTurnBytes;
  }

  KeyStream stream(std::size_t index) const { return {context_, items_[index]}; }

  float* scores(std::size_t index) const { return scratch_.scores + index * rows_ * kScorePitch; }

  // scores = Q K^T, or weighted += weights V, for the keys of `part` that the panel sees.
  HWY_NOINLINE void multiply(Side side, std::size_t index, Span part, Prefetcher& ahead) {
    const PanelState& state = panels_[index];
    const TileMask& mask = state.mask_owner->mask;
    part = mask.empty() ? Span{} : part.intersect(mask.hull());
    if (part.empty()) {
      return;
    }
    const bool is_k = side == Side::keys;
    stream(index).locate(side, tile_.first, part, located_);
    if (is_k) {
      stream(index).read_scales(side, tile_.first, part, located_);
    }
    for (const Span segment : mask.segments()) {
      const Span keys = segment.intersect(part);
      for (Span block = first_block(keys); !block.empty();
           block = first_block({block.end, keys.end})) {
        StreamBlock rows{operands(side, block), block.size(),
                         round_up(is_k ? context_.problem.qk_dim : context_.problem.v_dim, kGrain),
                         scores(index) + block.begin, &located_.scales[block.begin]};
        for (int row = 0; row < rows_; row += kRowGroup, rows.lines += kRowGroup * kScorePitch) {
          const int kernel = std::min(rows_ - row, kRowGroup) - 1;
          if (is_k) {
            kernels_.keys[kernel](rows,
                                  state.queries + row * qk_size_ / kChunk * kernels_.query_words,
                                  &units_[index * rows_ + row], ahead);
          } else {
            kernels_.values[kernel](rows, state.weighted + row * v_size_, ahead);
          }
        }
      }
    }
  }

  // Rows that are strided, end within a grain or hold fp8 are staged first.
  HWY_INLINE const std::byte* const* operands(Side side, Span block) {
    const bool is_k = side == Side::keys;
    const RowList<std::byte> rows{&located_.starts[block.begin], block.size(),
                                  is_k ? context_.problem.qk_dim : context_.problem.v_dim,
                                  (is_k ? context_.arguments.k : context_.arguments.v).dim_stride};
    if (rows.stride == 1 && rows.size % kGrain == 0 && !kernels_.always_stages) {
      return rows.starts;
    }
    kernels_.stage(rows, reinterpret_cast<std::byte*>(is_k ? scratch_.keys : scratch_.values),
                   staged_.data());
    return staged_.data();
  }

  // The score mod, then the mask.
  void modify_scores(const PanelState& state, float* lines, Span keys) {
    const TileMask& mask = state.mask_owner->mask;
    if (context_.rewrites_scores) {
      context_.rewrite_scores(
          {state.panel, keys.shifted(tile_.first), {lines + keys.begin, kScorePitch, 1}, true},
          mask.hides ? &mask.visible[keys.begin] : nullptr, scratch_.mods);
    }
    const Span hiding = keys.intersect(mask.hiding);
    for (std::int64_t key = hiding.begin; key < hiding.end; ++key) {
      for (std::uint64_t hidden = all_rows(state.panel) & ~mask.visible[key]; hidden != 0;
           hidden &= hidden - 1) {
        lines[std::countr_zero(hidden) * kScorePitch + key] = -kInfinity;
      }
    }
  }

  // Scores become weights, in which the values' scales are folded. Vectors lie on the tile's grid,
  // so that the order of the sums does not depend on which keys were skipped.
  HWY_NOINLINE void weigh(std::size_t index, Prefetcher& ahead) {
    PanelState& state = panels_[index];
    const TileMask& mask = state.mask_owner->mask;
    if (mask.empty()) {
      return;
    }
    for (const Span keys : mask.segments()) {
      modify_scores(state, scores(index), keys);
    }
    constexpr int kStride = kWeighed * kLanes;
    const Span whole{round_down(mask.hull().begin, kStride), round_up(mask.hull().end, kStride)};
    for (int row = 0; row < rows_; ++row) {
      float* line = scores(index) + row * kScorePitch;
      std::int64_t done = whole.begin;
      for (const Span keys : mask.segments()) {
        std::fill(line + done, line + keys.begin, -kInfinity);
        done = keys.end;
      }
      std::fill(line + done, line + whole.end, -kInfinity);
      const Floats largest = largest_of(line, whole, splat(state.largest[row]));
      if (!hn::AllTrue(kF32, hn::Eq(largest, splat(state.largest[row])))) {
        raise_shift(state, row, max_of_lanes(largest));
      }
    }
    stream(index).read_scales(Side::values, tile_.first, mask.hull(), located_);
    if (context_.problem.dtype == DType::bf16) {
      exponentiate<true>(state, scores(index), whole, ahead);
    } else {
      exponentiate<false>(state, scores(index), whole, ahead);
    }
  }

  template <bool kCoarse>
  HWY_INLINE void exponentiate(PanelState& state, float* line, Span keys, Prefetcher& ahead) const {
    const float unit = kernels_.value_unit;
    for (int row = 0; row < state.panel.rows; ++row, line += kScorePitch) {
      const Weigher weigher(splat(state.shift[row]), context_.softmax_scale);
      Floats sum = hn::Zero(kF32);
      for (std::int64_t key = keys.begin; key < keys.end; key += std::int64_t{kWeighed} * kLanes) {
        ahead.turns_for<kWeighingTurns * Prefetcher::kTurnBytes>();
        Floats weights[kWeighed];
        unroll<kWeighed>([&](auto i)
                             FLEXATTN_INLINE { weights[i] = load(line + key + i * kLanes); });
        weigher.weigh<kCoarse>(weights);
        unroll<kWeighed>([&](auto i) FLEXATTN_INLINE {
          const std::int64_t at = key + i * kLanes;
          sum = hn::Add(sum, weights[i]);
          store(unit == 0 ? weights[i]
                          : hn::Mul(weights[i], hn::Mul(load(&located_.scales[at]), splat(unit))),
                line + at);
        });
      }
      state.sum[row] += hn::GetLane(hn::SumOfLanes(kF32, sum));
    }
  }

  static HWY_INLINE Floats largest_of(const float* line, Span keys, Floats largest) {
    for (std::int64_t key = keys.begin; key < keys.end; key += std::int64_t{kWeighed} * kLanes) {
      const auto at = [&](std::int64_t i) FLEXATTN_INLINE { return load(line + key + i * kLanes); };
      largest = hn::Max(largest, hn::Max(hn::Max(at(0), at(1)), hn::Max(at(2), at(3))));
    }
    return largest;
  }

  // What was summed so far shrinks with it.
  HWY_INLINE void raise_shift(PanelState& state, int row, Floats largest) const {
    const Floats before = splat(state.shift[row]);
    const Floats shift = next_shift(before, largest, context_.shift_slack);
    const Floats rescale = Weigher(shift, context_.softmax_scale).weight<false>(before);
    state.largest[row] = hn::GetLane(largest);
    state.shift[row] = hn::GetLane(shift);
    state.sum[row] *= hn::GetLane(rescale);
    float* weighted = state.weighted + row * v_size_;
    for (std::int64_t d = 0; d < v_size_; d += kLanes) {
      store(hn::Mul(load(weighted + d), rescale), weighted + d);
    }
  }

  void finish(std::size_t index) const {
    const PanelState& state = panels_[index];
    for (int row = 0; row < rows_; ++row) {
      float* weighted = state.weighted + row * v_size_;
      kernels_.restore_order(weighted, v_size_);
      finish_row(context_, items_[index], state.panel.queries[row],
                 {weighted, state.shift[row], state.sum[row], state.largest[row]});
    }
  }

  const StreamKernels& kernels_;
  const Context& context_;
  const Items items_;
  const Scratch& scratch_;
  const std::span<PanelState> panels_;
  const int rows_;  // Of each panel.
  const std::int64_t qk_size_;
  const std::int64_t v_size_;
  KeyTile tile_;
  FetchQueue queue_;
  KeyRows located_{};
  std::array<const std::byte*, kKeyBlock + kLanes> staged_;
  std::array<float, plan::kMostJoinedRows> units_;  // Of queries in fixed point.
};

const StreamKernels& widening_kernels(const plan::Problem& problem) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (problem.kv_dtype == DType::i8 && problem.dtype == DType::bf16 &&
      problem.qk_dim <= kMostFixedPointSize) {
    return kKernels<std::int8_t, Products::integers>;
  }
#endif
  const StreamKernels* kernels = nullptr;
  with_stored(problem.kv_dtype, [&]<class T>(T*) FLEXATTN_INLINE { kernels = &kKernels<T>; });
  return *kernels;
}

void decode(const Context& context, Items items, Items next, const Scratch& scratch) {
  Decoder(widening_kernels(context.problem), context, items, scratch).run(next);
}

#if FLEXATTN_HAS_NATIVE_BF16
void decode_native(const Context& context, Items items, Items next, const Scratch& scratch) {
  Decoder(kKernels<BFloat16, Products::bf16_pairs>, context, items, scratch).run(next);
}
#endif

}  // namespace

// With more rows the prefill kernel is faster: at once if it has the native dot product for the
// values too, and otherwise when its rows repay staging the keys.
const DecodeKernel& choose_decode([[maybe_unused]] bool native_bf16) {
#if FLEXATTN_HAS_NATIVE_BF16
  static constexpr DecodeKernel kNative{8, decode_native};
  if (native_bf16) {
    return kNative;
  }
#endif
  static constexpr DecodeKernel kWidening{kLanes == 16 ? 24 : std::min(16, kPanelLanes), decode};
  return kWidening;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const DecodeKernel& decode_kernel(Isa isa, bool native_bf16) {
  return FLEXATTN_FOR_ISA(isa, choose_decode)(native_bf16);
}
}  // namespace flexattn::cpu
#endif
